"""The likelihood of r, for band powers whose variance is quadratic in their mean.

Its logarithm is the integral over r of the score tensorᵀ C⁻¹ (data − mean), with C at that mean. For bands that are
χ²-distributed, as on the whole sky, that is the exact likelihood, however few modes they have.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import brentq

GRID_POINTS = 1001
_SEARCHED_POINTS, _LARGEST_R = 201, 1e4
_REWEIGHTINGS = 4
_NEGLIGIBLE = 12  # the fall in ln L at which the posterior's grid ends


class Fit(NamedTuple):
    """At each of some r, with the amplitudes of the other templates that fit best there."""

    score: np.ndarray  # d ln L / dr
    sigma: np.ndarray  # the scatter of the estimate of r, on such skies
    chi2: np.ndarray
    amplitudes: np.ndarray  # (r, template)
    band_sigmas: np.ndarray  # (r, band)


class Likelihood(NamedTuple):
    scalar: np.ndarray  # (band): the mean for r = 0
    tensor: np.ndarray  # what r = 1 adds
    variances: np.ndarray  # (power of r, band)
    correlation: np.ndarray
    templates: np.ndarray  # (template, band) of whatever else may add power
    precisions: np.ndarray  # of the Gaussian priors on their amplitudes; zero for a flat one

    def fit(self, dl: np.ndarray, r: np.ndarray) -> Fit:
        """Any power scatters as tensor modes of the same power do. Less than none scatters as none does."""
        whitening = np.linalg.inv(np.linalg.cholesky(self.correlation)).T
        amplitudes, tensor = np.zeros((r.size, len(self.templates))), np.outer(r, self.tensor)
        for _ in range(_REWEIGHTINGS if len(self.templates) else 1):
            alike = np.maximum((tensor + amplitudes @ self.templates) / self.tensor, 0)
            sigmas = np.sqrt(np.polynomial.polynomial.polyval(alike, self.variances, tensor=False))
            others = self.templates / sigmas[:, None] @ whitening
            pair = np.stack([(dl - self.scalar - tensor) / sigmas, self.tensor / sigmas], axis=1) @ whitening
            overlaps = others @ pair.swapaxes(1, 2)
            solved = np.linalg.solve(others @ others.swapaxes(1, 2) + np.diag(self.precisions), overlaps)
            amplitudes = solved[..., 0]
        left = pair @ pair.swapaxes(1, 2) - overlaps.swapaxes(1, 2) @ solved
        return Fit(left[:, 0, 1], left[:, 1, 1] ** -0.5, left[:, 0, 0], amplitudes, sigmas)

    def log(self, dl: np.ndarray, r: np.ndarray) -> np.ndarray:
        """ln L on a rising grid, less its largest value there."""
        values = cumulative_trapezoid(self.fit(dl, r).score, r, initial=0)
        return values - values.max()

    def peak(self, dl: np.ndarray) -> float:
        """The most likely r. It may be negative, as an unbiased estimate must be free to be."""
        r = self._searched()
        falls = np.flatnonzero(np.diff(self.fit(dl, r).score > 0, append=False))
        if not (falls := falls[falls < r.size - 1]).size:
            return float(r[self.log(dl, r).argmax()])
        best = falls[self.log(dl, r)[falls].argmax()] if falls.size > 1 else falls[0]
        return float(brentq(lambda one: self.fit(dl, np.array([one])).score[0], r[best], r[best + 1], xtol=1e-8))

    def posterior(self, dl: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A grid that holds it, and the density there, for a flat prior on r ≥ 0."""
        r = self._searched(20 * GRID_POINTS + 1)[10 * GRID_POINTS :].clip(0)
        held = np.flatnonzero(self.log(dl, r) > -_NEGLIGIBLE)
        grid = np.linspace(r[max(held[0] - 1, 0)], r[min(held[-1] + 1, r.size - 1)], GRID_POINTS)
        density = np.exp(self.log(dl, grid))
        return grid, density / cumulative_trapezoid(density, grid)[-1]

    def _searched(self, points: int = _SEARCHED_POINTS) -> np.ndarray:
        """Steps that are a small part of the error at r = 0, or of r itself."""
        unit = self.fit(self.scalar, np.zeros(1)).sigma[0]
        return unit * np.sinh(np.linspace(-1, 1, points) * np.arcsinh(_LARGEST_R / unit))

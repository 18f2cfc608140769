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
_DISTORTION_LENGTH = 0.4  # in ln ℓ: about the scale on which a method's weights change
_FAINTEST_MODE = 0.01


class Fit(NamedTuple):
    """At each of some r, with the amplitudes of the other templates that fit best there."""

    score: np.ndarray  # d ln L / dr
    sigma: np.ndarray  # the scatter of the estimate of r, on such skies
    chi2: np.ndarray
    residual: np.ndarray  # (r, band)
    band_sigmas: np.ndarray  # (r, band)


class Likelihood(NamedTuple):
    scalar: np.ndarray  # (band): the mean for r = 0
    tensor: np.ndarray  # what r = 1 adds
    variances: np.ndarray  # (power of r, band)
    correlation: np.ndarray
    residuals: np.ndarray  # (template, band) of foregrounds, each with a free amplitude
    distortions: np.ndarray  # (mode, band): fractions of the residuals' sum, each times a unit Gaussian
    uncertain: np.ndarray  # (template, band) of any other power, each times a unit Gaussian

    def fit(self, dl: np.ndarray, r: np.ndarray) -> Fit:
        """Any power scatters as tensor modes of the same power do. Less than none scatters as none does."""
        whitening = np.linalg.inv(np.linalg.cholesky(self.correlation)).T
        templates = np.tile(np.vstack([self.residuals, self.distortions, self.uncertain]), (r.size, 1, 1))
        free, foreground = len(self.residuals), len(self.residuals) + len(self.distortions)
        priors = np.diag(np.arange(templates.shape[1]) >= free)
        parts, tensor = np.zeros_like(templates), np.outer(r, self.tensor)
        for _ in range(_REWEIGHTINGS if priors.size else 1):
            templates[:, free:foreground] = parts[:, :free].sum(axis=1, keepdims=True).clip(0) * self.distortions
            alike = np.maximum((tensor + parts.sum(axis=1)) / self.tensor, 0)
            sigmas = np.sqrt(np.polynomial.polynomial.polyval(alike, self.variances, tensor=False))
            others = templates / sigmas[:, None] @ whitening
            pair = np.stack([(dl - self.scalar - tensor) / sigmas, self.tensor / sigmas], axis=1) @ whitening
            overlaps = others @ pair.swapaxes(1, 2)
            solved = np.linalg.solve(others @ others.swapaxes(1, 2) + priors, overlaps)
            parts = solved[..., :1] * templates
        left = pair @ pair.swapaxes(1, 2) - overlaps.swapaxes(1, 2) @ solved
        return Fit(left[:, 0, 1], left[:, 1, 1] ** -0.5, left[:, 0, 0], parts[:, :foreground].sum(axis=1), sigmas)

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


def smooth_distortions(ell: np.ndarray, rms: float) -> np.ndarray:
    """The modes (mode, band) of a Gaussian process in ln ℓ, with this `rms` at each of the bands' centres."""
    distances = np.subtract.outer(np.log(ell), np.log(ell)) / _DISTORTION_LENGTH
    variances, modes = np.linalg.eigh(rms**2 * np.exp(-(distances**2) / 2))
    kept = variances > _FAINTEST_MODE * variances[-1]
    return (modes[:, kept] * np.sqrt(variances[kept])).T

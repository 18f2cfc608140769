"""One sky's band powers, with their covariance and windows, from its pseudo-spectra."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubesep.sphere.windows import last_above
from cubesep.stats.spectra.coupling import Coupling, dl_per_cl
from cubesep.stats.spectra.covariance import band_covariance, smooth_power, variance_patterns
from cubesep.stats.spectra.estimators import band_powers, xfaster
from cubesep.stats.spectra.pseudo import MaskedSky
from cubesep.theory.spectra import fiducial_spectra

_ANALYTIC_FROM_ELL = 20
_WELL_RESOLVED = 0.3  # the beam down to which a smoothed noise map has independent modes


def estimated(
    name: str,
    sky: MaskedSky,
    coupling: Coupling,
    edges: np.ndarray,
    estimator: np.ndarray,
    total: np.ndarray,
    noise: np.ndarray | None,
    noise_map: np.ndarray | None,
    noise_estimates: int,
) -> dict[str, Any]:
    """`estimator` is MASTER's. `total` and `noise` are pseudo-spectra, the latter a mean of `noise_estimates`."""
    fiducial = np.zeros((6, coupling.reach + 1))
    fiducial[:4] = fiducial_spectra(coupling.reach) * dl_per_cl(coupling.reach)
    fiducial, signal = fiducial[: len(total)], total if noise is None else total - noise
    power = smooth_power(sky, coupling, fiducial, total, noise)
    second, fourth = (np.mean(one, axis=1, dtype=float) for one in (sky.weights**2, (sky.weights**2) ** 2))
    found: dict[str, Any] = {"f_sky": second**2 / fourth}
    if name == "xfaster":
        known = power.noise * (noise is not None)
        modes = found["f_sky"][[0, -1, -1][: len(coupling.transfer)]]
        solved = xfaster(coupling, edges, fiducial, signal, known, power.signal + power.noise, modes)
        estimator = solved.estimator
        found |= {"fisher": solved.fisher, "converged": solved.converged}
    patterns = variance_patterns(
        sky.weights, noise_map, last_above(coupling.transfer[0, : sky.lmax + 1], _WELL_RESOLVED)
    )
    repeats = np.inf if noise is None else noise_estimates
    covariance = band_covariance(estimator, edges, coupling.pairs, power, patterns, repeats)
    return found | {
        "estimator": estimator,
        "dl": band_powers(signal, estimator, 0),
        "sigma": np.sqrt(np.einsum("sbsb->sb", covariance)),
        "covariance": covariance,
        "windows": coupling.windows(estimator),
    }


def with_measured_errors(found: dict[str, Any], ensemble: np.ndarray, edges: np.ndarray) -> dict[str, np.ndarray]:
    """The lowest bands take the ensemble's scatter: their spectra change too fast for the analytic covariance."""
    measured = (edges[:-1] < _ANALYTIC_FROM_ELL) & (found["sigma"] > 0)
    factor = np.divide(ensemble.std(axis=0, ddof=1), found["sigma"], out=np.ones(measured.shape), where=measured)
    return {"sigma": found["sigma"] * factor, "covariance": found["covariance"] * np.multiply.outer(factor, factor)}

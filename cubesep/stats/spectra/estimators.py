"""Band powers as linear estimators (spectrum, band, pseudo-spectrum, ell) on pseudo-spectra less their noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.windows import ratio, reciprocal
from cubesep.stats.spectra.coupling import Coupling, dl_per_cl

_LEAST_PASSED = 0.01  # of a band's power, by the high-pass filter
_WORST_CONDITION = 1e7
_TE = 3
_MOST_ITERATIONS, _SETTLED_SIGMAS = 40, 0.005
# These keep D positive definite where a noisy band power would not.
_FAINTEST_MODEL = 0.2
_LARGEST_CORRELATIONS = np.array([[0, 0.8, 0.25], [0.8, 0, 0.25], [0.25, 0.25, 0]])


class XFaster(NamedTuple):
    estimator: np.ndarray
    fisher: np.ndarray  # (spectrum, band, spectrum, band), of the band powers
    converged: bool


def band_means(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The plain mean of (..., ell) in each band."""
    return np.add.reduceat(values[..., : edges[-1]], edges[:-1], axis=-1) / np.diff(edges)


def band_powers(pseudo: np.ndarray, estimator: np.ndarray, less: np.ndarray | float) -> np.ndarray:
    """(..., spectrum, band), from pseudo-spectra (..., spectrum, ell) `less` their noise."""
    return np.tensordot(pseudo - less, estimator, ((-2, -1), (2, 3)))


def _measurable(coupling: Coupling, edges: np.ndarray) -> np.ndarray:
    """Which bands (spectrum, band) the filter on E and B leaves something of."""
    passed = band_means(ratio(coupling.transfer, coupling.transfer[0]) ** 2, edges) > _LEAST_PASSED
    return np.array([passed[a] & passed[b] for a, b in coupling.pairs])


def master(coupling: Coupling, edges: np.ndarray) -> np.ndarray:
    """Bin, then invert the binned coupling, for a D_ℓ that is flat in each band (Hivon et al. 2002)."""
    count, used = len(coupling.pairs), _measurable(coupling, edges)
    response = coupling.of_bands(np.ones((count, 1)), edges)
    binning = band_means(np.diag(dl_per_cl(coupling.lmax)), edges)
    weights = np.einsum("st,lb->sltb", np.eye(count), binning)
    return _unbiased(weights[..., used], response[..., used], used)[0]


def xfaster(
    coupling: Coupling,
    edges: np.ndarray,
    fiducial: np.ndarray,
    signal: np.ndarray,
    noise: np.ndarray,
    smooth_total: np.ndarray,
    modes: np.ndarray,
) -> XFaster:
    """Iterate q = F⁻¹ Σ_ℓ ½ (2ℓ + 1) g Tr[D⁻¹ ∂S/∂q D⁻¹ (Ĉ − N)], with D = S(q) + N (Rocha et al. 2011).

    `signal` is the measured Ĉ − N, and `noise` and `smooth_total` are smooth N and Ĉ. `modes` is each field's g.
    Each band scales its part of the `fiducial` D_ℓ, and the last also whatever lies beyond it.
    """
    used, is_auto = _measurable(coupling, edges), np.array([a == b for a, b in coupling.pairs])
    response, powers = (
        _band_shapes(coupling, edges, fiducial, smooth_total)[..., used],
        band_means(fiducial, edges)[used],
    )
    floor = np.maximum(_FAINTEST_MODEL * smooth_total, 1e-6 * response @ powers)[is_auto]  # a field may be empty
    for _ in range(_MOST_ITERATIONS):
        precision = _precision(response @ powers + noise, floor, modes, coupling.pairs)
        weights = np.matmul(precision, response.swapaxes(0, 1)).swapaxes(0, 1)
        estimator, fisher = _unbiased(weights, response, used)
        previous, powers = powers, band_powers(signal, estimator, 0)[used]
        if converged := bool((np.abs(powers - previous) * np.sqrt(np.diag(fisher))).max() < _SETTLED_SIGMAS):
            break
    whole = np.zeros((used.size, used.size))
    whole[np.ix_(used.ravel(), used.ravel())] = fisher
    return XFaster(estimator, whole.reshape(used.shape * 2), converged)


def _band_shapes(coupling: Coupling, edges: np.ndarray, fiducial: np.ndarray, total: np.ndarray) -> np.ndarray:
    """∂S/∂q (spectrum, ell, true spectrum, band), scaled so that q is the mean D_ℓ of its band."""
    wide, shapes = (
        np.append(edges[:-1], coupling.reach + 1),
        np.where([[a == b] for a, b in coupling.pairs], fiducial, 1),
    )
    means = band_means(shapes, edges)
    response = coupling.of_bands(shapes, wide) / means
    # TE has zeros, which no factor can move. Its q adds a constant, and its slope within a band follows TT's q,
    # unless E is too faint to hold the CMB.
    if len(shapes) > 1 and np.median(ratio(total[1], coupling(fiducial)[1])) > _FAINTEST_MODEL:
        slopes = fiducial - np.repeat(band_means(fiducial, np.append(0, edges)), np.diff(wide, prepend=0), axis=1)
        response[_TE, :, 0] += coupling.of_bands(slopes, wide)[_TE, :, _TE] / means[0]
    return response


def _precision(
    model: np.ndarray, floor: np.ndarray, modes: np.ndarray, pairs: tuple[tuple[int, int], ...]
) -> np.ndarray:
    """½ (2ℓ + 1) g Tr[D⁻¹ E_s D⁻¹ E_t] as (ell, s, t), where E_s marks the places of spectrum s in D."""
    fields = len(floor)
    places = np.zeros((len(pairs), fields, fields))
    for row, (a, b) in enumerate(pairs):
        places[row, a, b] = places[row, b, a] = 1
    rms = np.sqrt(np.maximum(model[:fields], floor)).T
    correlation = ratio(np.einsum("sl,sab->lab", model, places), rms[:, :, None] * rms[:, None])
    limit = _LARGEST_CORRELATIONS[:fields, :fields]
    scale = ratio(modes**0.25, rms)
    inverse = np.linalg.inv(np.clip(correlation, -limit, limit) + np.eye(fields)) * scale[:, :, None] * scale[:, None]
    ell, halves = np.arange(len(rms)), inverse[:, None] @ places
    return np.einsum("lsab,ltba->lst", halves, halves) * ((ell + 0.5) * (ell >= 2))[:, None, None]


def _unbiased(weights: np.ndarray, response: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimator (Wᵀ R)⁻¹ Wᵀ and the matrix Wᵀ R, from W and R (spectrum, ell, used band). Other bands are NaN."""
    flat = weights.reshape(-1, weights.shape[-1])
    normal = flat.T @ response.reshape(flat.shape)
    scale = reciprocal(np.sqrt(np.abs(np.diag(normal))))
    balanced = normal * scale * scale[:, None]
    if not np.linalg.cond(balanced) < _WORST_CONDITION:
        raise InputError("spectra: the mask leaves too little sky to tell these bands apart; raise bin_width")
    estimator = np.full((*used.shape, *weights.shape[:2]), np.nan)
    estimator[used] = ((np.linalg.inv(balanced) * scale * scale[:, None]) @ flat.T).reshape(-1, *weights.shape[:2])
    return estimator, normal

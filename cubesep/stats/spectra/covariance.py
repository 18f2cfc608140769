"""The Gaussian covariance of band powers, in the narrow-kernel approximation (Efstathiou 2004).

A masked field is a sum of parts, each with its own pseudo-spectrum and its own pattern of variance on the sky: the
signal, the uneven noise, and the B modes that the mask's edges make.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import roots_legendre

from cubesep.sphere.alm import power_spectrum
from cubesep.sphere.bins import bin_centres, bin_edges, binned
from cubesep.sphere.healpix import analyse, nside_of
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import ratio
from cubesep.stats.spectra.coupling import Coupling, dl_per_cl
from cubesep.stats.spectra.estimators import band_means
from cubesep.stats.spectra.pseudo import MaskedSky

_NOISE_BINS, _TOTAL_BINS = (1000, 0.1), (3000, 0.25)  # least modes and relative width
_PATTERN_NSIDE = 128
_NOISE_CELL_BEAMS = 12
_PARTS_PER_BAND = 4
_TT, _TP, _PP, _NOISE_T, _NOISE_P, _EDGES = range(6)


class Power(NamedTuple):
    """Smooth pseudo-spectra (spectrum, ell). Errors that followed each band's own fluctuation would bias a fit low."""

    signal: np.ndarray
    noise: np.ndarray
    edge_share: np.ndarray  # (signal or noise, ell): how much of BB the edges make


def smooth_power(
    sky: MaskedSky, coupling: Coupling, fiducial: np.ndarray, total: np.ndarray, noise: np.ndarray | None
) -> Power:
    """The `fiducial` D_ℓ and a smooth noise, scaled to the measured `total`. An unknown noise is what the CMB lacks."""
    fields, is_auto = len(coupling.transfer), np.array([[a == b] for a, b in coupling.pairs])
    flat = is_auto * dl_per_cl(coupling.reach)
    signal, white = coupling(fiducial), coupling(flat)
    if noise is None:
        level = _scaled_to(total, white, _NOISE_BINS) - _scaled_to(signal, white, _NOISE_BINS)
        smooth = np.maximum(level, 0)
    else:
        smooth = _scaled_to(noise, white, _NOISE_BINS)
    scale = np.sqrt(ratio(_scaled_to(total, (signal + smooth) * is_auto, _TOTAL_BINS), signal + smooth))[:fields]
    factor = np.array([scale[a] * scale[b] for a, b in coupling.pairs])
    share = np.zeros((2, sky.lmax + 1))
    if fields > 1:
        unmixed = np.mean(sky.weights[1] ** 2) * ratio(coupling.transfer[2] ** 2, dl_per_cl(coupling.reach))
        share = 1 - ratio((unmixed * [fiducial[2], flat[2]])[:, : sky.lmax + 1], np.array([signal[2], white[2]]))
    return Power(signal * factor, smooth * factor, share.clip(0, 1))


def _scaled_to(measured: np.ndarray, shape: np.ndarray, bins: tuple[int, float]) -> np.ndarray:
    """`shape` times the factor, piecewise linear in its logarithm, that gives it the measured power in wide bins."""
    ell = np.arange(shape.shape[1])
    edges, shape = bin_edges(ell[-1], *bins), np.maximum(shape, 0)
    for _ in range(4):
        factor = binned(ratio(measured, shape), edges)
        logarithm = np.log(np.maximum(factor, 1e-6 * np.abs(factor).max(axis=1, keepdims=True) + 1e-30))
        if edges.size > 2:
            centres = bin_centres(edges)
            logarithm = make_interp_spline(centres, logarithm, k=1, axis=1)(np.maximum(ell, centres[0]))
        shape = shape * np.exp(logarithm) * factor.any(axis=1, keepdims=True)
    return shape


def variance_patterns(weights: np.ndarray, noise: np.ndarray | None, lmax: int) -> np.ndarray:
    """Where each part's variance lies, as maps (pattern, cell) with unit mean. `noise` is one map of it, if known."""
    native = nside_of(weights.shape[1])
    nside, t, p = min(native, _PATTERN_NSIDE), weights[0], weights[-1]
    edges = p * (p.max() - p) + 1e-6 * p * p  # ∝ |∇w|², if w rises as sin²
    tt, tp, pp, edges = (pixel_means(one, nside) for one in (t * t, t * p, p * p, edges))
    depths = [np.ones(1)] * 2
    if noise is not None:
        # Cells large enough to hold about a hundred modes, so that chance adds little to the unevenness.
        coarse = min(nside, 1 << max(0, round(np.log2(lmax / 3 / _NOISE_CELL_BEAMS))))
        for row, (values, kept) in enumerate(((noise[:1], t > 0), (noise[1:], p > 0))):
            squares = pixel_means(np.where(kept, np.square(values).sum(axis=0), 0), coarse)
            if squares.any():
                depths[row] = pixel_means(ratio(squares, pixel_means(kept, coarse)), nside)
    patterns = np.array([tt, tp, pp, tt * depths[0], pp * depths[1], edges])
    return ratio(patterns, patterns.mean(axis=1, keepdims=True, dtype=float))


def band_covariance(
    estimator: np.ndarray,
    edges: np.ndarray,
    pairs: tuple[tuple[int, int], ...],
    power: Power,
    patterns: np.ndarray,
    noise_estimates: float,
) -> np.ndarray:
    """(spectrum, band, spectrum, band). The noise that was subtracted is the mean of so many `noise_estimates`."""
    lmax = edges[-1] - 1
    steps = np.linspace(edges[:-1], edges[1:], _PARTS_PER_BAND + 1).round().astype(int)
    fine = np.union1d(steps, bin_edges(lmax, 1, 0.1)[: np.searchsorted(bin_edges(lmax, 1, 0.1), 100)])
    kernel = _kernels(patterns, fine)

    def parts(a: int, b: int) -> list[tuple[int, np.ndarray, bool]]:
        """The pattern and the power of each part of ⟨a b⟩, and whether it is noise."""
        row = pairs.index((min(a, b), max(a, b)))
        signal, noise = power.signal[row], power.noise[row]
        if a != b:
            return [(_TP, signal, False)] * (a + b == 1)
        if a < 2:
            return [((_TT, _PP)[a], signal, False), ((_NOISE_T, _NOISE_P)[a], noise, True)]
        leaked, noise_leaked = power.edge_share * [signal, noise]
        inner = [(_PP, signal - leaked, False), (_NOISE_P, noise - noise_leaked, True)]
        return [*inner, (_EDGES, leaked, False), (_EDGES, noise_leaked, True)]

    # Within a fine bin, the estimator times the power is taken as constant.
    rms = np.sqrt(power.signal + power.noise, where=np.array([[a == b] for a, b in pairs]), out=0 * power.signal)
    size = np.array([rms[a] * rms[b] for a, b in pairs])
    summed = np.add.reduceat(estimator * size, fine[:-1], axis=-1).reshape(-1, len(pairs), fine.size - 1)
    covariance = np.zeros((len(summed), len(summed)))
    for (s, (a, b)), (t, (c, d)) in itertools.product(enumerate(pairs), repeat=2):
        block = np.zeros((fine.size - 1,) * 2)
        for one, other in (((a, c), (b, d)), ((a, d), (b, c))):
            for (i, x, x_is_noise), (j, y, y_is_noise) in itertools.product(parts(*one), parts(*other)):
                x, y = (band_means(ratio(v, rms[m] * rms[n]), fine) for v, (m, n) in ((x, one), (y, other)))
                repeats = 1 + (x_is_noise and y_is_noise) / noise_estimates
                block += repeats * kernel(min(i, j), max(i, j)) * (np.outer(x, y) + np.outer(y, x)) / 2
        if block.any():
            covariance += summed[:, s] @ block @ summed[:, t].T
    return ((covariance + covariance.T) / 2).reshape(estimator.shape[:2] * 2)


def _kernels(patterns: np.ndarray, fine: np.ndarray) -> Callable[[int, int], np.ndarray]:
    """Ξ_ℓℓ′ = ½ ∫ ξ P_ℓ P_ℓ′ dcos θ, averaged in bins, for the correlation function ξ of any two patterns."""
    lmax, reach = fine[-1] - 1, 2 * nside_of(patterns.shape[1])
    alm, ell = analyse(patterns[:, None], reach)[:, 0], np.arange(reach + 1)
    nodes, weights = roots_legendre(lmax + reach // 2 + 1)
    legendre = np.polynomial.legendre.legvander(nodes, max(lmax, reach))
    means = band_means(legendre, fine)

    @cache
    def kernel(i: int, j: int) -> np.ndarray:
        correlation = legendre[:, : reach + 1] @ ((2 * ell + 1) / (4 * np.pi) * power_spectrum(alm[i], alm[j]))
        return means.T * (correlation * weights / 2) @ means

    return kernel

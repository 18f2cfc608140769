"""The ILC weights of one band."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cubesep.errors import NOTHING_TO_FIT, InputError
from cubesep.separators.least_variance import least_cross_variance, least_variance_of
from cubesep.separators.nilc.bands import Channels, domain_sigma, grid_for, weighted_sum
from cubesep.separators.nilc.cells import CellSums, cell_sums, smooth
from cubesep.sphere.alm import multipole_block
from cubesep.sphere.gauss_grid import GaussGrid
from cubesep.sphere.healpix import nside_of
from cubesep.sphere.needlets import band_limit, mode_count
from cubesep.sphere.resample import pixel_means

_MULTIPOLES_PER_BIN = 20
_BRIGHTNESS_SIGMA = 0.04
_BRIGHTEST_TYPICAL = 80
_STRONGEST_PRIOR = 32
_BIAS_PER_SCATTER = 0.3
PRIOR_LIMITS = (512, 360, 256, 180, 128, 90)
_LARGEST_CHI2_PER_WEIGHT = 2


def cleaned_spectrum(channels: Channels, target: np.ndarray, lmax: int, *, falling: bool) -> np.ndarray:
    """A smooth C_ℓ of what a harmonic ILC leaves: the `target` (channel, 1), and what comes with it."""
    tilt = np.maximum(np.arange(lmax + 1.0), 1) ** falling  # flattens a C_ℓ ∝ 1/ℓ² within a bin
    edges = [2]
    while edges[-1] + 10 <= lmax or len(edges) == 1:
        edges.append(edges[-1] + max(_MULTIPOLES_PER_BIN, edges[-1] // 5))
    edges[-1] = lmax + 1
    centres, power = [], []
    for start, stop in itertools.pairwise(edges):
        ells = range(start, stop, max(1, (stop - start) // (_MULTIPOLES_PER_BIN if start < 60 else 4)))
        members = [c for c, window in enumerate(channels.deconvolution) if window.size > ells[-1]]
        modes = np.array(
            [
                np.concatenate([multipole_block(alm, ell) * (window[ell] * tilt[ell]) for ell in ells])
                for alm, window in ((channels.alms[c], channels.deconvolution[c]) for c in members)
            ]
        )
        centres.append((ells[0] + ells[-1]) / 2)
        power.append(np.mean((least_variance_of(modes @ modes.T, target[members]) @ modes) ** 2))
    return np.exp(np.interp(np.arange(lmax + 1), centres, np.log(power))) / tilt**2


class BandFit(NamedTuple):
    weights: np.ndarray  # (channel, theta, phi)
    cleaned: np.ndarray | None  # the harmonics of this band of the fitted sky
    prior_lmax: np.ndarray


def band_sums(
    channels: Channels, window: np.ndarray, scale: np.ndarray, rows: int, fit_weight: np.ndarray | None
) -> tuple[CellSums, np.ndarray]:
    """The sums over each cell of the channels seen through `window * scale`, and those needlet maps."""
    grid = grid_for(window, rows)
    needlets = channels.needlets(window * scale, grid)
    sums = cell_sums(needlets, grid, rows, None if fit_weight is None else _on_grid(fit_weight, grid))
    if not sums.covered.any():
        raise InputError(NOTHING_TO_FIT)
    return sums, needlets


def fit_band(
    sets: Sequence[Channels],
    window: np.ndarray,
    scale: np.ndarray,
    laws: np.ndarray,
    *,
    modes: float,
    rows: int,
    fit_weight: np.ndarray | None,
    target_share: np.ndarray | None,
) -> BandFit:
    """Local weights for the channels seen through `window * scale`, from domains that hold `modes`.

    `sets` are the full mission, or a half-sum and a half-difference. With `target_share`, the target's part of the
    cleaned power at each ℓ, the covariances are pooled with a prior.
    """
    channels, sigma = sets[0], domain_sigma(window, modes)
    sums, needlets = band_sums(channels, window, scale, rows, fit_weight)
    if target_share is None:
        # Only where a fit mask leaves a domain empty does this count.
        typical = np.ones_like(sums.area)
        prior = _Prior(sums.mean(typical), typical, 1e-9, 0)
    else:
        reach = channels.lmax if len(sets) == 1 else band_limit(window)  # other multipoles have other noise
        prior = _prior(
            sums,
            window,
            laws,
            modes,
            target_share[: reach + 1],
            lambda wider: band_sums(channels, wider, scale, rows, fit_weight)[0],
        )
    covariance = sums.local(sigma) + prior.strength * prior.covariance
    if len(sets) == 1:
        weights = np.moveaxis(least_variance_of(covariance, laws), -1, 0).astype(np.float32)
        return BandFit(weights, weighted_sum(needlets, weights, window), np.array(prior.lmax))
    noise = band_sums(sets[1], window, scale, rows, fit_weight)[0]
    pooled_noise = noise.local(sigma) + prior.strength * noise.mean(prior.typical)
    pooled_modes = min(modes * (1 + prior.strength) ** 2, mode_count(window) * sums.covered.sum() / (4 * np.pi))
    weights = least_cross_variance(covariance, pooled_noise, laws, pooled_modes)
    return BandFit(np.moveaxis(weights, -1, 0), None, np.array(prior.lmax))


class _Prior(NamedTuple):
    covariance: np.ndarray
    typical: np.ndarray  # the cells' weights in it
    strength: float
    lmax: int  # the last multipole that it was taken from


def _on_grid(fit_weight: np.ndarray, grid: GaussGrid) -> np.ndarray:
    nside = min(nside_of(fit_weight.size), 1 << (grid.theta.size // 2).bit_length())
    return grid.sample(pixel_means(fit_weight, nside))


def _prior(
    sums: CellSums,
    window: np.ndarray,
    laws: np.ndarray,
    modes: float,
    target_share: np.ndarray,
    sums_through: Callable[[np.ndarray], CellSums],
) -> _Prior:
    """The covariance of the typical sky.

    Added to a local covariance, it decides the directions in which the local sky is no brighter than usual, where a
    small domain would mostly fit chance correlations with the CMB. Brighter directions stay local.
    """
    ell = np.arange(window.size)
    share = np.average(target_share, weights=((2 * ell + 1) * window**2)[: target_share.size])
    brightest = 1 + (_BRIGHTEST_TYPICAL - 1) * share
    typical = _typical_cells(sums, brightest)
    own = prior = sums.mean(typical)
    prior_lmax = band_limit(window)
    free_weights = len(own) - laws.shape[1]

    # Higher multipoles hold the same foregrounds against far more CMB modes. Take the widest range whose weights
    # clean this band as well as its own do, to within chance.
    sky_modes = (
        mode_count(window) * (typical * sums.covered).sum() ** 2 / (typical**2 * sums.covered).sum() / (4 * np.pi)
    )
    least_variance = _variance(own, own, laws)
    for limit in PRIOR_LIMITS if free_weights else ():
        end = min(limit, target_share.size)
        if end <= band_limit(window) + 1 or limit > 2.9 * max(end, PRIOR_LIMITS[-1] / 2):
            continue  # no wider than the band, or no different from the next limit
        tail = np.zeros_like(window)
        tail[:end] = target_share[:end] * np.cos(np.pi * np.maximum(ell[:end] / limit - 0.5, 0))
        wide = np.where(ell <= window.argmax(), window, np.maximum(window, tail))
        wide_sums = sums_through(wide * math.sqrt(((2 * ell + 1) @ window**2) / ((2 * ell + 1) @ wide**2)))
        candidate = wide_sums.mean(_typical_cells(wide_sums, brightest))
        if sky_modes * (_variance(candidate, own, laws) / least_variance - 1) < _LARGEST_CHI2_PER_WEIGHT * free_weights:
            prior, prior_lmax = candidate, end - 1
            break

    # Local weights bias the band's power by 2 free_weights / (modes (1 + strength)); its scatter is √(2 / all modes).
    unbiased = free_weights * math.sqrt(2 * mode_count(window)) / (_BIAS_PER_SCATTER * modes) - 1
    return _Prior(prior, typical, max(_STRONGEST_PRIOR * share, unbiased, 1e-3), prior_lmax)


def _variance(fitted_to: np.ndarray, covariance: np.ndarray, laws: np.ndarray) -> float:
    weights = least_variance_of(fitted_to, laws)
    return max(float(weights @ covariance @ weights), 1e-38)


def _typical_cells(sums: CellSums, brightest: float) -> np.ndarray:
    """Weights that fade out the cells which, in any channel, exceed `brightest` times the usual variance."""
    covered = smooth(sums.covered, _BRIGHTNESS_SIGMA)
    inside = sums.covered > 0
    variance = smooth(np.diagonal(sums.products, axis1=-2, axis2=-1), _BRIGHTNESS_SIGMA)[inside] / covered[inside, None]
    brightness = (variance / np.maximum(np.median(variance, axis=0), 1e-12 * variance.max(axis=0))).max(axis=-1)
    weight = np.zeros_like(covered)
    weight[inside] = np.maximum(brightness / (brightest * np.median(brightness)), 1) ** -2.0
    return weight

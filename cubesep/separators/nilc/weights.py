"""The ILC weights of one band."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cubesep.errors import InputError
from cubesep.separators.nilc.bands import Channels, domain_sigma, grid_for, weighted_sum
from cubesep.separators.nilc.cells import CellSums, cell_sums, smooth
from cubesep.sphere.alm import multipole_block
from cubesep.sphere.gauss_grid import GaussGrid
from cubesep.sphere.healpix import nside_of
from cubesep.sphere.needlets import band_limit, mode_count
from cubesep.sphere.resample import pixel_means

_RIDGE = 1e-13  # on a unit diagonal: the rounding of float32 maps, so that no covariance is singular
_MULTIPOLES_PER_BIN = 20
_BRIGHTNESS_SIGMA = 0.04
_BRIGHTEST_TYPICAL = 80
_STRONGEST_PRIOR = 32
_BIAS_PER_SCATTER = 0.3
PRIOR_LIMITS = (512, 360, 256, 180, 128, 90)
_LARGEST_CHI2_PER_WEIGHT = 2


def ilc_weights(covariance: np.ndarray) -> np.ndarray:
    """C⁻¹a / aᵀC⁻¹a for covariances (..., channel, channel) in µK_CMB, where a is all ones."""
    scale = 1 / np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    correlation = covariance * scale[..., :, None] * scale[..., None, :] + _RIDGE * np.eye(scale.shape[-1])
    weights = np.linalg.solve(correlation, scale[..., None])[..., 0] * scale
    return weights / weights.sum(axis=-1, keepdims=True)


def cleaned_spectrum(channels: Channels, lmax: int, *, falling: bool) -> np.ndarray:
    """A smooth C_ℓ of what a harmonic ILC leaves: the CMB, and the noise and foregrounds that come with it."""
    tilt = np.maximum(np.arange(lmax + 1.0), 1) ** falling  # flattens a C_ℓ ∝ 1/ℓ² within a bin
    edges = [2]
    while edges[-1] + 10 <= lmax or len(edges) == 1:
        edges.append(edges[-1] + max(_MULTIPOLES_PER_BIN, edges[-1] // 5))
    edges[-1] = lmax + 1
    centres, power = [], []
    for start, stop in itertools.pairwise(edges):
        ells = range(start, stop, max(1, (stop - start) // (_MULTIPOLES_PER_BIN if start < 60 else 4)))
        modes = np.array(
            [
                np.concatenate([multipole_block(alm, ell) * (window[ell] * tilt[ell]) for ell in ells])
                for alm, window in zip(channels.alms, channels.deconvolution, strict=True)
                if window.size > ells[-1]
            ]
        )
        centres.append((ells[0] + ells[-1]) / 2)
        power.append(np.mean((ilc_weights(modes @ modes.T) @ modes) ** 2))
    return np.exp(np.interp(np.arange(lmax + 1), centres, np.log(power))) / tilt**2


class BandFit(NamedTuple):
    weights: np.ndarray  # (channel, theta, phi)
    cleaned: np.ndarray  # the harmonics of this band of the fitted sky
    prior_lmax: np.ndarray


def fit_band(
    channels: Channels,
    window: np.ndarray,
    scale: np.ndarray,
    *,
    modes: float,
    rows: int,
    fit_weight: np.ndarray | None,
    cmb_share: np.ndarray | None,
) -> BandFit:
    """Local weights for the channels seen through `window * scale`, from domains that hold `modes`.

    With `cmb_share`, the CMB's part of the cleaned power at each ℓ, the covariances are pooled with a prior.
    """

    def sums_of(needlets: np.ndarray, grid: GaussGrid) -> CellSums:
        return cell_sums(needlets, grid, rows, None if fit_weight is None else _on_grid(fit_weight, grid))

    def sums_through(other_window: np.ndarray) -> CellSums:
        other_grid = grid_for(other_window, rows)
        return sums_of(channels.needlets(other_window * scale, other_grid), other_grid)

    grid = grid_for(window, rows)
    needlets = channels.needlets(window * scale, grid)
    sums = sums_of(needlets, grid)
    if not sums.covered.any():
        raise InputError("fit_mask leaves no observed sky to fit: keep more of it")
    if cmb_share is None:
        # Only where a fit mask leaves a domain empty does this count.
        prior, prior_lmax = 1e-9 * sums.mean(np.ones_like(sums.area)), 0
    else:
        prior, prior_lmax = _prior(sums, window, modes, cmb_share[: channels.lmax + 1], sums_through)
    weights = np.moveaxis(ilc_weights(sums.local(domain_sigma(window, modes)) + prior), -1, 0).astype(np.float32)
    return BandFit(weights, weighted_sum(needlets, weights, window), np.array(prior_lmax))


def _on_grid(fit_weight: np.ndarray, grid: GaussGrid) -> np.ndarray:
    nside = min(nside_of(fit_weight.size), 1 << (grid.theta.size // 2).bit_length())
    return grid.sample(pixel_means(fit_weight, nside))


def _prior(
    sums: CellSums,
    window: np.ndarray,
    modes: float,
    cmb_share: np.ndarray,
    sums_through: Callable[[np.ndarray], CellSums],
) -> tuple[np.ndarray, int]:
    """The covariance of the typical sky, times its strength, and the last multipole that it was taken from.

    Added to a local covariance, it decides the directions in which the local sky is no brighter than usual, where a
    small domain would mostly fit chance correlations with the CMB. Brighter directions stay local.
    """
    ell = np.arange(window.size)
    share = np.average(cmb_share, weights=((2 * ell + 1) * window**2)[: cmb_share.size])
    brightest = 1 + (_BRIGHTEST_TYPICAL - 1) * share
    typical = _typical_cells(sums, brightest)
    own = prior = sums.mean(typical)
    prior_lmax = band_limit(window)
    free_weights = len(own) - 1

    # Higher multipoles hold the same foregrounds against far more CMB modes. Take the widest range whose weights
    # clean this band as well as its own do, to within chance.
    sky_modes = (
        mode_count(window) * (typical * sums.covered).sum() ** 2 / (typical**2 * sums.covered).sum() / (4 * np.pi)
    )
    least_variance = _variance(own, own)
    for limit in PRIOR_LIMITS if free_weights else ():
        end = min(limit, cmb_share.size)
        if end <= band_limit(window) + 1 or limit > 2.9 * max(end, PRIOR_LIMITS[-1] / 2):
            continue  # no wider than the band, or no different from the next limit
        tail = np.zeros_like(window)
        tail[:end] = cmb_share[:end] * np.cos(np.pi * np.maximum(ell[:end] / limit - 0.5, 0))
        wide = np.where(ell <= window.argmax(), window, np.maximum(window, tail))
        wide_sums = sums_through(wide * math.sqrt(((2 * ell + 1) @ window**2) / ((2 * ell + 1) @ wide**2)))
        candidate = wide_sums.mean(_typical_cells(wide_sums, brightest))
        if sky_modes * (_variance(candidate, own) / least_variance - 1) < _LARGEST_CHI2_PER_WEIGHT * free_weights:
            prior, prior_lmax = candidate, end - 1
            break

    # Local weights bias the band's power by 2 free_weights / (modes (1 + strength)); its scatter is √(2 / all modes).
    unbiased = free_weights * math.sqrt(2 * mode_count(window)) / (_BIAS_PER_SCATTER * modes) - 1
    return max(_STRONGEST_PRIOR * share, unbiased, 1e-3) * prior, prior_lmax


def _variance(fitted_to: np.ndarray, covariance: np.ndarray) -> float:
    weights = ilc_weights(fitted_to)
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

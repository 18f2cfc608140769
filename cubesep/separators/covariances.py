"""Spectral covariances of channels on the fainter part of the sky (Eq. 17)."""

from __future__ import annotations

from collections.abc import Sequence

import numba
import numpy as np

from cubesep.errors import NOTHING_TO_FIT, InputError
from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import GaussGrid, gauss_grid
from cubesep.sphere.healpix import analyse, npix_of, nside_of, synthesize
from cubesep.sphere.resample import mostly_inside, pixel_means
from cubesep.sphere.windows import cut_or_padded, gaussian_beam, reciprocal, sigma_radians

FAINTEST_MASKED_BEAM = 0.02  # of the sharpest: beyond, a channel is all noise, which a mask would spread to lower ℓ
_BRIGHTNESS_ARCMIN = 120
_FINEST_MASK_NSIDE = 256
_APODIZATION_ARCMIN = 120
_FADING_ARCMIN = 300
_FADED_SHARE = 0.2
_BRIGHT_OVER_MEDIAN = 25


def fwhm_within(lmax: int) -> float:
    """The narrowest Gaussian, in arcminutes, that a band limit does not make ring."""
    return 4 / lmax / sigma_radians(1)


def beam_within(fwhm_arcmin: float, lmax: int) -> np.ndarray:
    """A Gaussian beam (field, ell), widened if the band limit would make it ring."""
    return gaussian_beam(max(fwhm_arcmin, fwhm_within(lmax)), lmax)


def _nside_for(fwhm_arcmin: float) -> int:
    """One that holds a map of that smoothness."""
    return 1 << int(2 / sigma_radians(fwhm_arcmin)).bit_length()


def fainter_share(
    alms: Sequence[np.ndarray], deconvolution: Sequence[np.ndarray], inside: np.ndarray | None
) -> np.ndarray:
    """For each pixel, the share of the sky whose foregrounds are fainter, from harmonics of T, or of E and B.

    Channels come in order of frequency. The two at each end trace synchrotron and dust, in a difference with no CMB.
    A footprint need not hold the plane, so `inside` one only what stands far above the median counts as bright.
    """
    brightness = []
    nside = min(_FINEST_MASK_NSIDE, _nside_for(_BRIGHTNESS_ARCMIN))
    for pair in ((0, 1), (-1, -2)):
        lmax = min(2 * nside, *(deconvolution[c].shape[1] - 1 for c in pair))
        beam = beam_within(_BRIGHTNESS_ARCMIN, lmax)[0] * (np.arange(lmax + 1) >= 2)
        first, second = (filtered(alms[c], beam * deconvolution[c][:, : lmax + 1]) for c in pair)
        maps = synthesize(first - second, nside)
        maps = maps[:, mostly_inside(inside, nside)]
        brightness.append(((maps - np.median(maps, axis=1, keepdims=True)) ** 2).sum(axis=0))
    share = ranks(np.maximum(*map(ranks, brightness)))
    if inside is None:
        return share
    bright = np.logical_or(*(values > _BRIGHT_OVER_MEDIAN * np.median(values) for values in brightness))
    whole = np.zeros(npix_of(nside), np.float32)
    whole[mostly_inside(inside, nside)] = np.where(bright, share, share / 2)
    return whole


def ranks(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(values.size, np.float32)
    ranks[np.argsort(values)] = (np.arange(values.size) + 0.5) / values.size
    return ranks


def smoothed(values: np.ndarray, fwhm_arcmin: float, grid: GaussGrid) -> np.ndarray:
    """A HEALPix map of weights, smoothed, on a grid."""
    nside = min(max(nside_of(values.size), 8), _nside_for(fwhm_arcmin))
    lmax = min(3 * nside // 2, grid.theta.size - 1)
    beam = beam_within(fwhm_arcmin, lmax)[0]
    return grid.synthesize(filtered(analyse(pixel_means(values, nside)[None], lmax), beam))[0]


def apodized(mask: np.ndarray | None, fwhm_arcmin: float, grid: GaussGrid) -> np.ndarray:
    """Weights on a grid that rise smoothly from zero at the edge of a HEALPix mask, and are zero within small holes."""
    if mask is None or mask.min() == mask.max() > 0:
        return np.ones(grid.shape, np.float32)
    rise = np.clip(2 * smoothed(mask > 0, fwhm_arcmin, grid) - 1, 0, 1)
    return rise * rise * (3 - 2 * rise) * grid.sample(mask.astype(np.float32))


def sky_weights(share: np.ndarray, fraction: float | None, own: np.ndarray | None, lmax: int) -> np.ndarray:
    """Weights on the Gauss grid: the faintest `fraction` of the sky, apodized, times the user's `own`.

    With no fraction, the brightest fifth fades out gradually. It then pins the foregrounds down, but does not
    decide the weights.
    """
    grid = gauss_grid(lmax)
    if fraction is None:
        faint = smoothed(np.minimum(1, (1 - share) / _FADED_SHARE), _FADING_ARCMIN, grid)
    else:
        faint = apodized(share <= fraction, _APODIZATION_ARCMIN * (1 if fraction > 0.9 else 3), grid)
    return faint * apodized(own, _APODIZATION_ARCMIN, grid)


def flattening(deconvolution: Sequence[np.ndarray], lmax: int) -> np.ndarray:
    """A window (ell) under which the sky's power is about level: in T, or if the rows are E and B, in those."""
    sharpest = np.max([cut_or_padded(reciprocal(window[0]), lmax) for window in deconvolution], axis=0)
    ell = np.arange(lmax + 1)
    return sharpest * (ell + 0.5) ** (1 / len(deconvolution[0])) * (ell >= 2)


def masked(alm: np.ndarray, deconvolution: np.ndarray, common: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Harmonics (field, lm) of each field, as a scalar map through the `common` window, times `weights` (D.2)."""
    window = deconvolution * common[: deconvolution.shape[1]]
    lmax = len(weights) - 1
    if weights.min() == 1:
        return filtered(alm, cut_or_padded(window, lmax))
    grid, scale = gauss_grid(lmax), max(sky_mean(weights**2), 1e-30) ** -0.5
    through = filtered(alm, window * scale)
    return np.array([grid.analyse(grid.synthesize(row[None])[0] * weights, lmax) for row in through])


def sky_mean(values: np.ndarray) -> float:
    """Of values on a Gauss-Legendre grid."""
    return float(gauss_grid(len(values) - 1).cell_area @ values.sum(axis=1, dtype=float)) / (4 * np.pi)


def share_of_modes(weights: np.ndarray) -> float:
    if not weights.any():
        raise InputError(NOTHING_TO_FIT)
    return sky_mean(weights**2) ** 2 / sky_mean(weights**4)


def cross_spectra(alms: Sequence[np.ndarray]) -> np.ndarray:
    """R̂ (row, row, ell) of each channel's harmonics (field, lm). Rows are (field, channel), flattened."""
    lmax = lmax_of(alms[0].shape[1])
    return _summed_products(np.stack(alms, axis=1).reshape(-1, alms[0].shape[1]), lmax) / (2 * np.arange(lmax + 1) + 1)


@numba.njit(nogil=True, cache=True)
def _summed_products(alms: np.ndarray, lmax: int) -> np.ndarray:
    rows = len(alms)
    sums, real, imag = np.zeros((rows, rows, lmax + 1)), np.empty((rows, lmax + 1)), np.empty((rows, lmax + 1))
    for m in range(lmax + 1):
        start, count = m * (2 * lmax + 3 - m) // 2, lmax + 1 - m
        for i in range(rows):
            real[i, :count], imag[i, :count] = alms[i, start : start + count].real, alms[i, start : start + count].imag
            for j in range(i + 1):
                total = sums[i, j, m:]
                for k in range(count):
                    total[k] += (2 if m else 1) * (real[i, k] * real[j, k] + imag[i, k] * imag[j, k])
    for i in range(rows):
        for j in range(i):
            sums[j, i] = sums[i, j]
    return sums

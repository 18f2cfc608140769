"""SEVEM's fit masks, and its confidence masks (C.3)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from cubesep.options import Options
from cubesep.separators.covariances import beam_within, fwhm_within, ranks
from cubesep.separators.sevem.cleaning import Cleaning
from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import nside_of, ring_base, synthesize
from cubesep.sphere.resample import mostly_inside, pixel_means, resample
from cubesep.sphere.windows import cosine_rise, gaussian_beam, ratio

OTHER_MASKED_SHARE = 0.1
_LARGEST_REMOVED_SHARE = 0.25
_PLATEAU = 0.01


class SEVEMConfidence(Options):
    t_filter_arcmin: float = Field(30.0, gt=0)
    t_smoothing_arcmin: float = Field(60.0, gt=0)
    p_filter_arcmin: float = Field(90.0, gt=0)
    p_smoothing_arcmin: float | None = Field(None, gt=0)
    p_threshold: float | None = Field(None, gt=0)
    co_threshold: float = Field(0.5, gt=0)


def fit_masks(
    share: np.ndarray, masked_share: float, kept: Sequence[np.ndarray], own: np.ndarray | None, lmax: int
) -> list[np.ndarray]:
    """On the Gauss grid: the fit's mask, and a wider one to compare it with."""
    grid = gauss_grid(lmax)
    common = np.logical_and.reduce([grid.sample(mask) for mask in kept]) * np.float32(1)
    common, share = common * (1 if own is None else grid.sample(own)), grid.sample(share)
    return [common * (share <= 1 - masked) for masked in (masked_share, masked_share + OTHER_MASKED_SHARE)]


def temperature_mask(
    alms: Sequence[np.ndarray],
    cleaning: Cleaning,
    other: Cleaning,
    options: SEVEMConfidence,
    nside: int,
    inside: np.ndarray | None,
) -> np.ndarray:
    """Where reconstructions disagree: neighbouring cleaned maps, and the fits within two masks."""
    coarse = min(nside, 256)
    beam = gaussian_beam(max(options.t_filter_arcmin, fwhm_within(min(cleaning.lmax, 2 * coarse))), cleaning.lmax)[0]
    beam = beam * (np.arange(beam.size) >= 2)

    def seen(alm: np.ndarray) -> np.ndarray:
        return synthesize(filtered(alm, np.ones(min(cleaning.lmax, 2 * coarse) + 1)), coarse)[0]

    combined = cleaning.combined(alms, beam)
    differences = [seen(combined - other.combined(alms, beam))]
    for pair in itertools.pairwise(range(len(cleaning.targets))):
        common = np.minimum(beam, cleaning.resolution[list(pair)].min(axis=0))
        first, second = (cleaning.one(alms, index, ratio(common, cleaning.response[index])) for index in pair)
        differences.append(seen(first - second))
    # The largest scales are left out of the dispersion, as chance would move it more than the foregrounds do.
    cmb = seen(filtered(combined, cosine_rise(0, min(30, cleaning.lmax / 4), cleaning.lmax)))
    at = mostly_inside(inside, coarse)
    kept = np.logical_and.reduce([_before_plateau(np.abs(one - np.median(one[at])), cmb, at) for one in differences])
    return resample(kept[None], beam_within(options.t_smoothing_arcmin, 2 * coarse)[:1], nside)[0] > 0.5


def _before_plateau(difference: np.ndarray, cmb: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Remove the brightest pixels of a difference, and their neighbours, until the CMB's dispersion stops falling."""
    neighbours = ring_base(nside_of(cmb.size)).neighbors(np.arange(cmb.size))
    brightest = np.maximum(difference, np.where(neighbours >= 0, difference[neighbours], 0).max(axis=1))
    order = np.flatnonzero(inside)[np.argsort(brightest[inside])]
    variance = (np.cumsum(cmb[order].astype(float) ** 2) / np.arange(1, order.size + 1))[::-1]
    variance = variance[: 1 + int(_LARGEST_REMOVED_SHARE * order.size)]
    chance = _PLATEAU + 2 / np.sqrt(order.size)
    removed = int(np.argmax(variance <= np.median(variance[variance.size // 2 :]) * (1 + chance)))
    return brightest <= brightest[order[-1 - removed]]


def brightest_residuals(polarization: np.ndarray, share: float, nside: int, inside: np.ndarray | None) -> np.ndarray:
    """The mask of all but the `share` of the sky where the smoothed P² of a cleaned map is greatest."""
    lmax = min(lmax_of(polarization.shape[1]), 256)
    coarse = min(nside, 128)
    beam = beam_within(90, lmax)[1]
    square = (synthesize(filtered(polarization, beam), coarse) ** 2).sum(axis=0)
    wide = beam_within(180, 2 * coarse)[:1]
    at = mostly_inside(inside, coarse)
    return pixel_means(ranks(resample(square[None], wide, coarse)[0] * at), nside) <= 1 - share * at.mean()

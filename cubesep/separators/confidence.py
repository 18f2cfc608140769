"""Confidence masks from the local power of a cleaned map (B.1)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from cubesep.options import Options
from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.resample import mostly_inside
from cubesep.sphere.windows import gaussian_beam, sigma_radians

# The default widths scale with the output beam, up to a smoothing that still follows the Galactic plane.
_PEAK_TIMES_FWHM = 8500
_RELATIVE_WIDTH = 0.12
_NARROWEST_FILTER = 30
_WIDEST_SMOOTHING_ARCMIN = 300
_OUTLIER_SIGMAS = 6
_SIGMA_PER_MAD = 1.4826


class Confidence(Options):
    """Filters and thresholds (µK²) of the masks. Whatever is not given follows from the beam and the map."""

    t_ell_peak: float | None = Field(None, gt=0)
    t_ell_width: float | None = Field(None, gt=0)
    t_smoothing_arcmin: float | None = Field(None, gt=0)
    t_threshold: float | None = Field(None, gt=0)
    p_filter_arcmin: float | None = Field(None, gt=0)
    p_smoothing_arcmin: float | None = Field(None, gt=0)
    p_threshold: float | None = Field(None, gt=0)


def confidence_masks(
    cleaned: np.ndarray,
    noise: np.ndarray | None,
    options: Confidence,
    fwhm_arcmin: float,
    nside: int,
    inside: Sequence[np.ndarray | None] = (None, None),
    first: int = 0,
) -> np.ndarray:
    """Masks (mask_field, cell) from the harmonics of a cleaned sky and, if there is one, of its half-difference.

    The typical sky is that `inside` each footprint. With `first` = 1, that of P alone.
    """
    lmax = lmax_of(cleaned.shape[-1])
    scale = max(fwhm_arcmin, _PEAK_TIMES_FWHM / (0.6 * lmax))  # the beam, unless the band limit is coarser

    def smoothing(given: float | None, beams: float) -> float:
        return given or max(min(beams * scale, _WIDEST_SMOOTHING_ARCMIN), 3 * scale)

    peak = options.t_ell_peak or _PEAK_TIMES_FWHM / scale
    width = options.t_ell_width or max(_RELATIVE_WIDTH * peak, min(_NARROWEST_FILTER, peak / 3))
    t_window = np.exp(-0.5 * ((np.arange(lmax + 1) - peak) / width) ** 2)  # Eq. 13
    steps = [(slice(0, 1), t_window, smoothing(options.t_smoothing_arcmin, 24), options.t_threshold)]
    if len(cleaned) > 1:
        p_window = gaussian_beam(options.p_filter_arcmin or min(6 * scale, max(30, scale)), lmax)[1]
        steps.append((slice(1, 3), p_window, smoothing(options.p_smoothing_arcmin, 42), options.p_threshold))

    masks = []
    for rows, window, smoothing_arcmin, threshold in steps[first:]:
        power = total = local_power(cleaned[rows], window, smoothing_arcmin)
        if noise is not None:
            power = total - local_power(noise[rows], window, smoothing_arcmin)
        masks.append(
            synthesize(power[None], nside)[0] <= (threshold or _outlier_threshold(power, total, inside[rows.start]))
        )
    return np.array(masks)


def local_power(alm: np.ndarray, window: np.ndarray, smoothing_arcmin: float) -> np.ndarray:
    """Harmonics of T², or of Q² + U², taken after `window` and then smoothed."""
    lmax = int(np.flatnonzero(window >= 1e-3 * window.max())[-1])
    smooth_lmax = min(int(5 / sigma_radians(smoothing_arcmin)), 2 * lmax)
    grid = gauss_grid(lmax + smooth_lmax // 2 + 1)
    values = grid.synthesize(filtered(alm, window[: lmax + 1]))
    square = np.square(values, out=values).sum(axis=0)
    return filtered(grid.analyse(square, smooth_lmax), gaussian_beam(smoothing_arcmin, smooth_lmax)[0])


def _outlier_threshold(power: np.ndarray, total: np.ndarray, inside: np.ndarray | None) -> float:
    """Where the excess over the typical sky is as large as the typical total power, and is no chance."""
    sample, total_sample = synthesize(np.array([[power], [total]]), 32)[:, 0, mostly_inside(inside, 32)]
    typical = np.median(sample)
    scatter = _SIGMA_PER_MAD * np.median(np.abs(sample - typical))
    return float(typical + max(np.median(total_sample), _OUTLIER_SIGMAS * scatter))

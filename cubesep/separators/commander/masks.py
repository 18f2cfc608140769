"""Each level's processing mask and confidence mask, and its fill (A.3)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cubesep.separators.commander.ladder import Level
from cubesep.separators.noise import variance_through
from cubesep.sphere.constrained import constrained_fill, with_measured_noise
from cubesep.sphere.detection import find_sources, hole_radii
from cubesep.sphere.dipole import dipole_map, fit_dipole
from cubesep.sphere.healpix import analyse
from cubesep.sphere.inpaint import Inpainter
from cubesep.sphere.points import outside_discs
from cubesep.sphere.resample import mostly_inside, pixel_means, resample, wholly_inside
from cubesep.sphere.windows import gaussian_beam
from cubesep.theory.spectra import fiducial_spectra

# Limits on the CMB's local error: as a share of the CMB's rms, and as a multiple of the typical error.
_PROCESSING_LIMITS = (0.8, 5.0)  # beyond these a fill is nearer the truth
_CONFIDENCE_LIMITS = (0.15, 3.0)
_UNSEEN_SHARE = (0.03, 0.15)  # in T, and in P, whose indices are not its own


class Masks(NamedTuple):
    processing: np.ndarray
    confidence: np.ndarray
    error: np.ndarray  # the CMB's, locally


class Carbon(NamedTuple):
    """The CO of an earlier level, in K km/s, and what one of those adds to this level's CMB if it has no CO."""

    intensity: np.ndarray
    leak: float
    threshold: float | None


def _cmb_spectrum(level: Level) -> np.ndarray:
    return fiducial_spectra(level.lmax)[level.rows] * level.transfer**2


def level_masks(
    level: Level,
    cmb: np.ndarray,
    figures: np.ndarray,
    degrees_of_freedom: int,
    earlier: Masks | None,
    carbon: Carbon | None,
    source_threshold: float | None,
    inside: np.ndarray | None,
) -> Masks:
    """From a level's CMB (stokes, cell) and its `FIGURES`.

    What the model misses shows in χ², and reaches the CMB as noise does: the local error is σ √(χ² / dof). What it
    takes for CMB does not show, so a share of the foregrounds is added.
    """
    chi2, noise, converged, foreground = figures
    nside, coarse = level.nside, max(2, level.nside // 2)
    seen = mostly_inside(inside, nside)
    beam = gaussian_beam(2 * level.options.fwhm_arcmin, min(level.lmax, 2 * coarse))[:1]

    def smooth(values: np.ndarray) -> np.ndarray:
        return np.exp(resample(np.log(pixel_means(values, coarse) + 1e-6)[None], beam, nside)[0])

    error = (
        smooth(
            noise**2 * np.maximum(chi2 / (degrees_of_freedom * len(cmb)), 1)
            + (_UNSEEN_SHARE[len(cmb) - 1] * foreground) ** 2
        )
        ** 0.5
    )
    rms, typical = (
        variance_through(_cmb_spectrum(level).mean(axis=0), np.ones(level.lmax + 1)) ** 0.5,
        np.median(error[seen]),
    )
    limits = [max(share * rms, multiple * typical) for share, multiple in (_PROCESSING_LIMITS, _CONFIDENCE_LIMITS)]
    masks = [(error <= limit) & (converged > 0) for limit in limits]
    if level.options.chi2_threshold:
        masks[0] = (smooth(chi2) <= level.options.chi2_threshold) & (converged > 0)
    masks = [mask & seen for mask in masks]
    if carbon:
        intensity = pixel_means(carbon.intensity, nside)
        intensity = intensity - np.median(intensity[seen])  # its zero level trades with the fitted monopoles
        for mask, limit in zip(masks, limits, strict=True):
            mask &= intensity <= carbon.threshold if carbon.threshold else intensity * abs(carbon.leak) <= limit
    if earlier:
        masks = [mask & wholly_inside(before, nside) for mask, before in zip(masks, earlier, strict=False)]
    if source_threshold:
        calm = cmb.copy()
        Inpainter(masks[0] | ~seen).fill(calm)
        found = find_sources(analyse(calm, min(level.lmax, 2 * nside)), level.transfer, source_threshold, inside)
        masks[0] &= outside_discs(found.angles, hole_radii(found.significance, level.transfer), nside)
    return Masks(masks[0], masks[0] & masks[1], error)


def filled_harmonics(
    level: Level,
    cmb: np.ndarray,
    noise: np.ndarray,
    masks: Masks,
    seed: int,
    tolerance: float,
    inside: np.ndarray | None,
) -> tuple[np.ndarray, float]:
    """A level's CMB with a constrained realization in its processing mask, and the solver's relative residual."""
    spectrum, kept = _cmb_spectrum(level), masks.processing
    shape = level.transfer**2 / variance_through(np.ones(level.lmax + 1), level.transfer)
    seen = mostly_inside(inside, level.nside)
    spectrum = spectrum + float(np.median(noise[seen])) ** 2 * shape
    if len(cmb) == 1 and kept.any():
        cmb = cmb - dipole_map(fit_dipole(cmb[0], kept, spectrum[0], masks.error), level.nside)
        spectrum[0, :2] = spectrum[0, 2]
    elif kept.any():  # a prior with less power than the map has would make the fill overshoot, and the solver crawl
        spectrum = with_measured_noise(cmb, kept, spectrum)
    rng = np.random.default_rng([seed, *level.name.encode()])
    filled, residual = constrained_fill(cmb, kept | ~seen, spectrum, rng, tolerance)
    return analyse(filled, level.lmax), residual

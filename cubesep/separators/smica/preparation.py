"""What SMICA does to the maps around its fit: sources, sky weights, the filled plane and the masks."""

from __future__ import annotations

from collections.abc import Sequence

import ducc0
import numpy as np
from scipy.spatial import KDTree

from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.detection import Detections, effective_sigma, measure_sources
from cubesep.sphere.healpix import analyse, nside_of, pixel_angles, synthesize
from cubesep.sphere.inpaint import Inpainter
from cubesep.sphere.points import point_harmonics
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import cosine_rise


def merged_positions(found: Sequence[Detections], transfer: np.ndarray) -> np.ndarray:
    """Each source once, where it was seen best."""
    order = np.argsort(-np.concatenate([one.significance for one in found]))
    angles = np.concatenate([one.angles for one in found])[order]
    if len(angles) < 2:
        return angles
    pairs = KDTree(ducc0.healpix.ang2vec(angles)).query_pairs(3 * effective_sigma(transfer), output_type="ndarray")
    return np.delete(angles, pairs[:, 1], axis=0)


def source_harmonics(
    alm: np.ndarray, transfer: np.ndarray, angles: np.ndarray, inside: np.ndarray | None
) -> np.ndarray:
    """T (1, lm) of the sources at `angles`, with their fluxes fitted in this channel.

    Every channel loses the same sources, seen in it or not: weights that cancel a source need all of it, or none.
    """
    if not len(angles):
        return np.zeros_like(alm)
    integrals = measure_sources(alm, transfer, angles, inside).integrals
    return filtered(point_harmonics(angles, integrals, lmax_of(alm.shape[1])), transfer)


def plane_fill(temperature: np.ndarray, share: np.ndarray, filled_share: float, nside: int) -> np.ndarray:
    """What replaces the brightest of the sky by a fill, as harmonics (1, lm) with no monopole or dipole.

    The output has none over the whole sky, so whatever stayed in the plane would come back as an offset elsewhere.
    """
    lmax = lmax_of(temperature.shape[1])
    nside = max(min(nside, 256), 2)
    inside = np.clip((pixel_means(share, nside) - 1 + filled_share) / (filled_share / 3), 0, 1)
    if not inside.any():
        return np.zeros_like(temperature)
    lmax_filled = min(lmax, 2 * nside)
    taper = 1 - cosine_rise(lmax_filled / 2, lmax_filled, lmax)
    before = synthesize(filtered(temperature, taper[: lmax_filled + 1]), nside)
    after = before.copy()
    Inpainter(inside == 0).fill(after)
    return filtered(analyse((after - before) * inside, lmax_filled), taper * (np.arange(lmax + 1) >= 2))


def enlarged_masks(
    masks: np.ndarray, share: np.ndarray, galactic_share: float, least_latitude_deg: float
) -> np.ndarray:
    """D.3: T also loses the brightest of the Galaxy, and P a band along the equator."""
    nside, masks = nside_of(masks.shape[1]), masks.copy()
    masks[0] &= pixel_means(share > 1 - galactic_share, nside) == 0
    masks[1:] &= np.abs(90 - np.degrees(pixel_angles(nside)[0])) >= least_latitude_deg if least_latitude_deg else True
    return masks

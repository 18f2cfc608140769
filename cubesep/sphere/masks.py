"""Checking, extending and apodizing masks, and fitting within them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from cubesep.errors import InputError
from cubesep.sphere.dipole import dipole_basis
from cubesep.sphere.healpix import npix_of, nside_of, pixel_arcmin, ring_base
from cubesep.sphere.resample import pixel_means, wholly_inside

_FEWEST_PIXELS = 12
_PIXELS_AT_ONCE = 1 << 20
_SEARCH_NSIDE = 256


def check_enough_sky(masks: np.ndarray) -> np.ndarray:
    """The same masks (mask_field, cell), if each leaves something to analyse."""
    for name, count in zip("TP", np.count_nonzero(masks, axis=1), strict=False):
        if count < _FEWEST_PIXELS:
            nside = nside_of(masks.shape[1])
            raise InputError(f"the {name} mask leaves {count} pixels at Nside {nside}: keep more of the sky")
    return masks


def union_of(masks: Sequence[np.ndarray], fields: int) -> np.ndarray:
    """What all of the masks (mask_field, cell) keep. One that has no P does not count there."""
    kept = np.ones((fields, masks[0].shape[1]), bool)
    for mask in masks:
        kept[: len(mask)] &= mask
    return kept


def without_dipole(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Maps (..., cell) less the monopole and dipole that fit them best with these weights."""
    basis = dipole_basis(nside_of(weights.size), np.arange(weights.size))
    return values - values @ (weights[:, None] * basis) @ np.linalg.pinv(basis.T * weights @ basis) @ basis.T


def apodized(mask: np.ndarray, width_arcmin: float) -> np.ndarray:
    """A binary mask that rises as sin²(π d / 2 width), where d is the distance to the nearest masked pixel."""
    base, width, weights = ring_base(nside_of(mask.size)), math.radians(width_arcmin / 60), mask.astype(np.float32)
    if mask.all() or not mask.any() or not width:
        return weights

    def in_parts(chosen: np.ndarray) -> list[np.ndarray]:
        return np.array_split(np.flatnonzero(chosen), 1 + int(chosen.sum()) // _PIXELS_AT_ONCE)

    near = np.ones_like(mask)
    if mask.size > npix_of(_SEARCH_NSIDE):  # most pixels are far from any edge, which a coarse mask shows sooner
        reach = width_arcmin + 3 * pixel_arcmin(_SEARCH_NSIDE)
        near = pixel_means(apodized(wholly_inside(mask, _SEARCH_NSIDE), reach) < 1, nside_of(mask.size)) > 0
    edge = np.concatenate([pixels[mask[base.neighbors(pixels)].any(axis=1)] for pixels in in_parts(~mask)])
    tree = KDTree(base.pix2vec(edge))
    for pixels in in_parts(mask & near):
        chord = tree.query(base.pix2vec(pixels), distance_upper_bound=width)[0]
        weights[pixels] = np.sin(np.pi / 2 * np.minimum(2 * np.arcsin(np.minimum(chord / 2, 1)) / width, 1)) ** 2
    return weights

"""Changes of resolution (Section 3.2)."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import analyse, nested_to_ring, nside_of, ring_base, ring_to_nested, synthesize
from cubesep.sphere.windows import gaussian_transfer, pixel_window, ratio

MASK_THRESHOLD = 0.9


def resample(maps: np.ndarray, factor: np.ndarray, nside: int) -> np.ndarray:
    """Eq. 1: multiply the harmonics by `factor` (field, ℓ) and synthesize at `nside`."""
    return synthesize(filtered(analyse(maps, factor.shape[-1] - 1), factor), nside)


def pixel_means(values: np.ndarray, nside: int) -> np.ndarray:
    """Average or repeat pixels to reach `nside`. For weights and flags: it distorts the spectra of maps."""
    native = nside_of(values.shape[-1])
    if native == nside:
        return values.astype(np.float32)
    nested = ring_to_nested(values)
    if native < nside:
        return nested_to_ring(np.repeat(nested, (nside // native) ** 2, axis=-1)).astype(np.float32)
    children = nested.reshape(*values.shape[:-1], -1, (native // nside) ** 2)
    return nested_to_ring(children.mean(axis=-1, dtype=np.float32))


def product_of_masks(masks: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """At the finest of their resolutions; None if none is given."""
    given = [mask for mask in masks if mask is not None]
    nside = max((nside_of(mask.size) for mask in given), default=0)
    return functools.reduce(np.multiply, (pixel_means(mask, nside) for mask in given)) if given else None


def wholly_inside(mask: np.ndarray, nside: int) -> np.ndarray:
    """The pixels at `nside` that touch nothing outside a binary mask."""
    return pixel_means(~mask, nside) == 0


def mostly_inside(footprint: np.ndarray | None, nside: int) -> np.ndarray:
    """The pixels at `nside` that stand for a footprint, however small; all, if there is none."""
    if footprint is None:
        return np.ones(12 * nside**2, bool)
    share = pixel_means(footprint, nside)
    return share >= 0.75 * share.max()


def eroded(kept: np.ndarray) -> np.ndarray:
    """A binary mask less the pixels that touch its holes."""
    neighbours, smaller = ring_base(nside_of(kept.size)).neighbors(np.flatnonzero(~kept)), kept.copy()
    smaller[neighbours[neighbours >= 0]] = False
    return smaller


def downgrade_mask(mask: np.ndarray, nside: int, fwhm_arcmin: float) -> np.ndarray:
    """Smooth a binary mask like a temperature map and keep what stays above 0.9."""
    native = nside_of(mask.size)
    lmax = min(3 * nside - 1, 2 * native)
    factor = ratio(gaussian_transfer(fwhm_arcmin, nside, lmax), pixel_window(native, lmax))[:1]
    return resample(mask[None], factor, nside)[0] >= MASK_THRESHOLD

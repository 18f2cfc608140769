"""Continuing maps beyond a footprint, so that whole-sky transforms can take them. See docs/partial_skies.md."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from cubesep.sphere.alm import filtered
from cubesep.sphere.dipole import dipole_basis, dipole_map
from cubesep.sphere.healpix import analyse, nside_of, pixel_arcmin, synthesize
from cubesep.sphere.inpaint import Inpainter, is_footprint
from cubesep.sphere.masks import apodized
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import gaussian_beam

Footprints = list[np.ndarray | None]  # of T, and of P: the observed pixels, or None if all are
_COLLAR_ARCMIN = 600
_COLLAR_NSIDE = 64
_FITTED_PIXELS = 20_000


def has_data(maps: np.ndarray) -> np.ndarray:
    """The pixels (cell) of noisy maps (row, cell) that were observed. Outside a footprint, zero stands for missing."""
    seen, filled = (reduce(np.logical_and, map(np.isfinite, maps)), reduce(np.logical_or, (row != 0 for row in maps)))
    filled &= seen
    return filled if 0 < np.count_nonzero(filled) < 0.999 * filled.size and is_footprint(filled) else seen


def over_own_footprint(noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Noise (stokes, cell) with zeros outside; its square, with its mean there; and the share (stokes, 1) inside."""
    seen = np.array([has_data(row[None]) for row in noise])
    noise, shares = np.where(seen, noise, 0), np.maximum(seen.mean(axis=1, keepdims=True), 1e-30)
    squares = noise**2
    return noise, np.where(seen, squares, (squares.mean(axis=1, keepdims=True) / shares).astype(np.float32)), shares


def grown(region: np.ndarray, arcmin: float) -> np.ndarray:
    """A binary map and all that lies within that distance of it."""
    return apodized(~region, arcmin) < 1


def core_of(footprint: np.ndarray, margin_arcmin: float) -> np.ndarray:
    """A footprint less a margin along its edges. Holes narrower than the margin, or than three pixels, get none."""
    nside = nside_of(footprint.size)
    coarse = min(nside, 512, 1 << int(4 * pixel_arcmin(1) / margin_arcmin).bit_length())
    hole = max(margin_arcmin / 2, 1.6 * pixel_arcmin(coarse))
    far_outside = ~grown(pixel_means(footprint, coarse) >= 0.5, hole)
    rim = grown(far_outside, hole + margin_arcmin + pixel_arcmin(coarse) / 2)
    return footprint & (pixel_means(rim, nside) == 0)


class Extender:
    """A linear map that keeps a footprint's pixels, fills a collar around it by diffusion, and fades that out.

    Cutting or apodizing the observed sky itself would not commute with the channels' beams.
    """

    def __init__(self, footprint: np.ndarray) -> None:
        nside = nside_of(footprint.size)
        coarse = min(nside, _COLLAR_NSIDE)
        width, touched = max(_COLLAR_ARCMIN, 8 * pixel_arcmin(coarse)), pixel_means(footprint, coarse) > 0
        halfway = analyse(grown(touched, width / 2)[None], 2 * coarse)
        smooth = synthesize(filtered(halfway, gaussian_beam(0.4 * width, 2 * coarse)[0]), nside)[0]
        # The fill also runs inward from the empty sky, and must meet itself where the collar has faded.
        reached = pixel_means(grown(touched, 2 * width), nside) > 0
        self._fade = np.where(footprint, 1, np.clip((smooth - 0.005) / 0.99, 0, 1) * reached).astype(np.float32)
        self._footprint, self._inpainter = footprint, Inpainter(footprint | ~reached)
        self._sample = np.flatnonzero(footprint)[:: 1 + footprint.sum() // _FITTED_PIXELS]
        self._to_dipole = np.linalg.pinv(dipole_basis(nside, self._sample))

    def extended(self, maps: np.ndarray) -> np.ndarray:
        """I (1, cell) fades into its own monopole and dipole over the footprint; Q and U (2, cell) into zero."""
        level: np.ndarray = np.zeros(1, np.float32)
        if len(maps) == 1:
            level = dipole_map(self._to_dipole @ maps[0, self._sample], nside_of(self._fade.size))
        rest = np.where(self._footprint, maps - level, np.float32(0))
        self._inpainter.fill(rest)
        return rest * self._fade + level


def cached_extender(footprint: np.ndarray) -> Extender:
    """For the realizations of an ensemble, which share their footprint."""
    return _unpacked_extender(np.packbits(footprint).tobytes())


@lru_cache(maxsize=2)
def _unpacked_extender(packed: bytes) -> Extender:
    return Extender(np.unpackbits(np.frombuffer(packed, np.uint8)) != 0)


def own_footprints(maps: np.ndarray) -> Footprints:
    """Those of maps (..., stokes, cell) that are all zero outside them, from the first of the maps."""
    first = maps.reshape(-1, *maps.shape[-2:])[0]
    seen = [has_data(rows) for rows in (first[:1], first[1:]) if len(rows)]
    return [None if one.all() or not one.any() else one for one in seen]


def extend_all(maps: np.ndarray, extenders: Sequence[Extender | None]) -> np.ndarray:
    """Maps (..., stokes, cell), with an extender for I and one for Q and U."""
    maps = np.array(maps, np.float32, copy=any(extenders) or None)
    for rows, extender in zip((slice(0, 1), slice(1, 3)), extenders, strict=False):
        if extender and rows.start < maps.shape[-2]:
            for index in np.ndindex(maps.shape[:-2]):
                maps[index][rows] = extender.extended(maps[index][rows])
    return maps


def cut(maps: np.ndarray, footprints: Footprints) -> np.ndarray:
    """Maps (..., stokes, cell) of any Nside, with zeros outside. One footprint alone serves every row."""
    if all(one is None for one in footprints):
        return maps
    nside = nside_of(maps.shape[-1])
    kept = [np.ones(maps.shape[-1], bool) if one is None else pixel_means(one, nside) > 0.5 for one in footprints]
    return np.where(np.array(kept)[[0, *[-1] * (maps.shape[-2] - 1)]], maps, maps.dtype.type(0))

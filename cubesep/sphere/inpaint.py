"""Filling pixels from their neighbours."""

from __future__ import annotations

import numba
import numpy as np

from cubesep.sphere.healpix import nside_of, ring_base
from cubesep.sphere.resample import pixel_means

_SWEEPS = 10
_OVER_RELAXATION = 1.4
_FOOTPRINT_NSIDE = 8


def is_footprint(observed: np.ndarray) -> bool:
    """Whether too much is missing to fill: half the sky, or a whole patch 7° (and at least 8 pixels) across."""
    patches = min(_FOOTPRINT_NSIDE, max(1, nside_of(observed.size) // 8))
    return bool(observed.mean() < 0.5 or pixel_means(observed, patches).min() == 0)


class Inpainter:
    """A linear fill of the pixels outside a mask: inward from each hole's edge, then by diffusion."""

    def __init__(self, kept: np.ndarray, sweeps: int = _SWEEPS) -> None:
        self._sweeps = sweeps
        holes = np.flatnonzero(~kept)
        neighbours = ring_base(nside_of(kept.size)).neighbors(holes)
        neighbours = np.where(neighbours < 0, neighbours.max(axis=1, keepdims=True), neighbours)
        # The work is done on a compact copy: the holes, then their rim.
        rim = np.unique(neighbours[kept[neighbours]])
        place = np.empty(kept.size, np.int32)
        self._pixels = np.concatenate([holes, rim])
        place[self._pixels] = np.arange(self._pixels.size)
        self._neighbours = place[neighbours]
        self._depth = _depths(self._neighbours, self._pixels.size)
        self._order = np.argsort(self._depth[: holes.size], kind="stable").astype(np.int32)

    def fill(self, maps: np.ndarray) -> None:
        """Change maps (..., cell) in place."""
        for index in np.ndindex(maps.shape[:-1]) if self._order.size else ():
            values = maps[index][self._pixels].astype(np.float64)
            _diffuse(values, self._neighbours, self._depth, self._order, self._sweeps)
            maps[index][self._pixels[: self._order.size]] = values[: self._order.size]


@numba.njit(nogil=True, cache=True)
def _depths(neighbours: np.ndarray, size: int) -> np.ndarray:
    """How many steps each pixel lies from the rim."""
    holes = len(neighbours)
    depth, queue, end = np.zeros(size, np.int32), np.empty(holes, np.int32), 0
    for hole in range(holes):
        if neighbours[hole].max() >= holes:
            depth[hole], queue[end], end = 1, hole, end + 1
    for position in range(holes):
        if position < end:
            for other in neighbours[queue[position]]:
                if other < holes and not depth[other]:
                    depth[other], queue[end], end = depth[queue[position]] + 1, other, end + 1
    return depth


@numba.njit(nogil=True, cache=True)
def _diffuse(values: np.ndarray, neighbours: np.ndarray, depth: np.ndarray, order: np.ndarray, sweeps: int) -> None:
    for hole in order:
        total, count = 0.0, 0
        for k in range(8):
            if depth[neighbours[hole, k]] < depth[hole]:
                total, count = total + values[neighbours[hole, k]], count + 1
        values[hole] = total / max(count, 1)
    for _ in range(sweeps):
        for hole in range(len(neighbours)):
            # The pixel just updated is the second or the sixth, and the sum waits for it: so those two come last.
            total = values[hole] * (8 / _OVER_RELAXATION - 8)
            for k in (0, 2, 3, 4, 6, 7, 5, 1):
                total += values[np.uint32(neighbours[hole, k])]
            values[hole] = total * (_OVER_RELAXATION / 8)

"""Filling missing pixels."""

from __future__ import annotations

import numpy as np

from cubesep.sphere.healpix import nside_of, ring_base
from cubesep.sphere.resample import pixel_means

_RELAXATION_STEPS = 20
_FOOTPRINT_NSIDE = 8


def is_footprint(observed: np.ndarray) -> bool:
    """Whether too much is missing to fill: half the sky, or a whole patch 7° (and at least 8 pixels) across."""
    patches = min(_FOOTPRINT_NSIDE, max(1, nside_of(observed.size) // 8))
    return bool(observed.mean() < 0.5 or pixel_means(observed, patches).min() == 0)


def fill_from_neighbours(maps: np.ndarray, observed: np.ndarray) -> None:
    """Fill the other pixels of maps (stokes, cell) in place: inward from each hole's edge, then by diffusion."""
    holes = np.flatnonzero(~observed)
    neighbours = ring_base(nside_of(observed.size)).neighbors(holes)
    exists = neighbours >= 0
    known = observed.copy()
    maps[:, holes] = 0
    waiting = np.arange(holes.size)
    while waiting.size and known.any():
        usable = exists[waiting] & known[neighbours[waiting]]
        reached = usable.any(axis=1)
        edge = waiting[reached]
        maps[:, holes[edge]] = _mean_where(maps, neighbours[edge], usable[reached])
        known[holes[edge]] = True
        waiting = waiting[~reached]
    # Lone pixels have converged already.
    wide = (exists & ~observed[neighbours]).any(axis=1)
    holes, neighbours, exists = holes[wide], neighbours[wide], exists[wide]
    for _ in range(_RELAXATION_STEPS):
        maps[:, holes] = _mean_where(maps, neighbours, exists)


def _mean_where(maps: np.ndarray, neighbours: np.ndarray, usable: np.ndarray) -> np.ndarray:
    return (maps[:, neighbours] * usable).sum(axis=-1) / usable.sum(axis=-1)

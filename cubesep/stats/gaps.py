"""Maps that are NaN outside a footprint, made fit for a transform of the whole sky."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, task, whole_block
from cubesep.cube.schema import split_maps
from cubesep.sphere.healpix import nside_of
from cubesep.sphere.resample import pixel_means


class Gaps:
    """The masked pixels that any of the `skies` lacks. They become zero in every map, so that all are treated alike.

    `kept` are delayed masks (mask_field, cell). A NaN on the sky that they keep stays, for the analysis to refuse.
    """

    def __init__(self, kept: Any, *skies: xr.Dataset) -> None:
        self._masks = task(_masks, kept, [task(_missing, whole_block(as_lazy(split_maps(sky)))) for sky in skies])

    def zeroed(self, maps: da.Array) -> da.Array:
        """Maps (..., stokes, cell) of any Nside. Their own masked NaN go too."""
        return map_rows(_zeroed, maps.shape[-2:], np.float32, maps, self._masks)

    def zeroed_cube(self, cube: xr.Dataset) -> xr.Dataset:
        return cube.assign(maps=cube["maps"].copy(data=self.zeroed(as_lazy(cube["maps"]))))


def _missing(maps: np.ndarray) -> np.ndarray:
    return np.array([np.isnan(rows).any(axis=0) for rows in (maps[:1], maps[1:])])


def _touching(masks: np.ndarray, cells: int) -> np.ndarray:
    return masks if masks.shape[1] == cells else pixel_means(masks, nside_of(cells)) > 0


def _masks(kept: np.ndarray, missing: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    gaps = np.logical_or.reduce([_touching(one, kept.shape[1]) for one in missing])[: len(kept)] & ~kept
    return kept, gaps if gaps.any() else None


def _zeroed(maps: np.ndarray, masks: tuple[np.ndarray, np.ndarray | None]) -> np.ndarray:
    (kept, gaps), (stokes, cells), missing = masks, maps.shape[-2:], np.isnan(maps)
    if gaps is None and not missing.any():
        return maps
    rows = [0, -1, -1][:stokes]
    if gaps is not None:
        missing |= _touching(gaps, cells)[rows]
    return np.where(missing & ~_touching(kept, cells)[rows], np.float32(0), maps)

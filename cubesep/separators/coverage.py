"""Where a sky's channels have data: their holes, and the footprint that they share."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, lazy_mask, map_rows, task, whole_block
from cubesep.cube.masks import given_masks
from cubesep.cube.schema import ROWS, split_maps
from cubesep.errors import InputError
from cubesep.sphere.footprint import Extender, Footprints, core_of, cut, extend_all, has_data
from cubesep.sphere.healpix import npix_of, nside_of
from cubesep.sphere.inpaint import is_footprint
from cubesep.sphere.resample import product_of_masks, wholly_inside

_SMALLEST_SHARE = 1e-3


class Coverage:
    """Delayed values, each for T and for P (the `group`), and each None wherever the sky is whole."""

    def __init__(
        self, cubes: Mapping[str, xr.Dataset], groups: int, fit_mask: Any, margin_arcmin: float, given: Any
    ) -> None:
        self.as_given, self.groups, self._fit_mask = cubes, groups, lazy_mask(fit_mask, "fit_mask")
        self._gaps = {name: _gaps_of(cube) for name, cube in cubes.items()}
        self._nside = max(cube.attrs["nside"] for cube in cubes.values())
        self.footprint = task(
            _shared,
            list(self._gaps.values()),
            list(cubes),
            given_masks(given, 2 * groups - 1, "footprint"),
            self._nside,
        )
        self._core = task(_cores, self.footprint, margin_arcmin)

    @property
    def cubes(self) -> dict[str, xr.Dataset]:
        """The channels as whole skies."""
        return {name: one.assign(maps=extended(one["maps"], self.footprint)) for name, one in self.as_given.items()}

    def inside(self, group: int) -> Any:
        """The footprint less its margin: where the statistics of the sky are to be taken."""
        return task(operator.getitem, self._core, group)

    def share(self, group: int) -> Any:
        """The footprint's share of the sky, by which the spectra of the channels are low."""
        return task(_share, self.footprint, group)

    def weight(self, group: int, channels: Sequence[str]) -> Any:
        """How much each pixel counts in a fit to these channels."""
        return task(product_of_masks, [self.kept(group, channels), self._fit_mask])

    def kept(self, group: int, channels: Sequence[str]) -> Any:
        """The pixels inside that all of these channels have in all their splits."""
        return task(_kept, [self._gaps[name] for name in channels], self.inside(group), group)

    def variables(self) -> dict[str, Any]:
        shape = (self.groups, npix_of(self._nside))
        footprint = da.from_delayed(task(_as_array, self.footprint, shape), shape, bool)
        return {"footprint": (("mask_field", "footprint_cell"), footprint), "is_partial": ((), ~footprint.all())}


def _gaps_of(cube: xr.Dataset) -> Any:
    flags = whole_block(da.asarray(cube["observed"].data)) if "observed" in cube else None
    return task(_gaps, whole_block(as_lazy(split_maps(cube))), flags)


def _gaps(maps: np.ndarray, flags: np.ndarray | None) -> Footprints:
    seen = [has_data(maps[rows]) for rows in ROWS if len(maps[rows])]
    if flags is not None:
        seen = [one & flags[..., row, :].reshape(-1, one.size).all(axis=0) for row, one in enumerate(seen)]
    return [None if one.all() else one for one in seen]


def _shared(gaps: Sequence[Footprints], names: Sequence[str], given: Footprints, nside: int) -> Footprints:
    footprints: Footprints = []
    for group, wanted in enumerate(given):
        own = {name: one[group] for name, one in zip(names, gaps, strict=True) if group < len(one)}
        partial = {name: one for name, one in own.items() if one is not None and is_footprint(one)}
        if wanted is not None and wanted.min() < 0.5:
            partial["and the option `footprint`" if partial else "within `footprint`"] = wanted >= 0.5
        common = np.logical_and.reduce([wholly_inside(one, nside) for one in partial.values()])
        if partial and common.mean() < _SMALLEST_SHARE:
            raise InputError(
                f"channels {', '.join(partial)} share {common.mean():.2%} of the sky in {'TP'[group]}, and separation "
                f"needs {_SMALLEST_SHARE:.1%}: choose `channels` whose footprints overlap"
            )
        footprints.append(common if partial else None)
    return footprints


def _cores(footprints: Footprints, margin_arcmin: float) -> Footprints:
    cores = [None if one is None else core_of(one, margin_arcmin) for one in footprints]
    if any(core is not None and not core.any() for core in cores):
        raise InputError(f"no pixel of the footprint lies {margin_arcmin:.0f}′ from its edge: lower `margin_arcmin`")
    return cores


def _share(footprints: Footprints, group: int) -> float:
    footprint = footprints[group]
    return 1.0 if footprint is None else float(footprint.mean())


def _kept(gaps: Sequence[Footprints], inside: np.ndarray | None, group: int) -> np.ndarray | None:
    kept = product_of_masks([inside, *(one[group] for one in gaps if group < len(one))])
    return None if kept is None else kept > 0


def _as_array(footprints: Footprints, shape: tuple[int, int]) -> np.ndarray:
    return np.array([np.ones(shape[1], bool) if one is None else one for one in footprints])


def as_footprints(stored: np.ndarray) -> Footprints:
    return [None if row.all() else row != 0 for row in stored]


def extended(maps: xr.DataArray, footprints: Any) -> xr.DataArray:
    """Maps that are continued beyond delayed footprints, whatever they held there."""
    extenders = task(_extenders, footprints, nside_of(maps.sizes["cell"]))
    return maps.copy(data=map_rows(extend_all, maps.shape[-2:], np.float32, as_lazy(maps), extenders))


def _extenders(footprints: Footprints, nside: int) -> list[Extender | None]:
    return [None if one is None else Extender(wholly_inside(one, nside)) for one in footprints]


def within(maps: da.Array, footprints: Any) -> da.Array:
    """Maps (..., stokes, cell) that are zero outside delayed footprints."""
    return map_rows(cut, maps.shape[-2:], maps.dtype, maps, footprints)

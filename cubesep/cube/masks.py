"""A cube's masks and a user's, as delayed values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import lazy_mask, task, whole_block
from cubesep.cube.schema import MASK_FIELDS, labels, mask_fields, on_healpix
from cubesep.errors import unknown_name
from cubesep.sphere.healpix import nside_of
from cubesep.sphere.masks import check_enough_sky
from cubesep.sphere.resample import MASK_THRESHOLD, pixel_means


def given_masks(mask: Any, stokes: int, source: str = "mask") -> list[Any]:
    """A user's mask for T and for P, each as a task's argument or None."""
    if isinstance(mask, xr.Dataset) and "mask" in mask:
        mask = mask["mask"]
    if isinstance(mask, xr.DataArray) and "mask_field" in mask.dims:
        mask = {name: mask.sel(mask_field=name) for name in mask["mask_field"].values}
    given = mask if isinstance(mask, Mapping) else dict.fromkeys(MASK_FIELDS, mask)
    for name in given:
        if name not in MASK_FIELDS:
            raise unknown_name("mask field", name, MASK_FIELDS)
    return [lazy_mask(given.get(name), f"{source} {name}") for name in mask_fields(stokes)]


def own_masks(cmb: xr.Dataset, stokes: int) -> Any:
    """A map's own delayed masks (mask_field, cell); the whole sky if it has none."""
    shape = (len(mask_fields(stokes)), cmb.sizes["cell"])
    return whole_block(da.asarray(cmb["mask"].data[: shape[0]] != 0) if "mask" in cmb else da.ones(shape, dtype=bool))


def analysis_masks(cmb: xr.Dataset, mask: Any, stokes: int) -> Any:
    """The delayed masks (mask_field, cell) of the sky that both the method and the user keep."""
    return task(kept_by_both, own_masks(cmb, stokes), given_masks(mask, stokes))


def kept_by_both(confidence: np.ndarray, given: Sequence[np.ndarray | None]) -> np.ndarray:
    nside = nside_of(confidence.shape[1])
    pairs = zip(confidence, given, strict=True)
    return check_enough_sky(
        np.array([mask if own is None else mask & (pixel_means(own, nside) >= MASK_THRESHOLD) for mask, own in pairs])
    )


def with_masks(cube: xr.Dataset, masks: Any) -> xr.Dataset:
    """The cube with these delayed masks (mask_field, cell)."""
    fields = mask_fields(cube.sizes["stokes"])
    mask = (("mask_field", "cell"), da.from_delayed(masks, (len(fields), cube.sizes["cell"]), bool))
    return on_healpix(cube.assign(mask=mask).assign_coords(mask_field=labels(fields)), cube.attrs["frame"])

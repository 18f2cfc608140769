"""Figures of maps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from cubesep.cube.schema import channels_of, split_maps
from cubesep.errors import InputError
from cubesep.report.labels import Results, by_label, difference_name, joined, resolution_of, unit_of
from cubesep.report.projection import Patch, pictures
from cubesep.report.sheets import FRACTION, Panel, comparison, gallery

_FIELD_DIMS = ("stokes", "field")
_DRAWS = {"realization", "chain", "draw"}
_MASKS = ("mask", "observed")
_MOST_WITH_POLARIZATION, _MOST_PANELS = 12, 36


def plot_maps(cubes: Results, *, split: str = "full", patch: Patch | None = None) -> Figure:
    """A row of I, Q and U, or of E and B, for each cube; grey where its mask leaves them out (Figs. 2, 6 and 7).

    `patch` is a centre's longitude and latitude and a width, in degrees, to draw in place of the whole sky (Fig. 8).
    """
    if patch is not None and not (np.shape(patch) == (3,) and abs(patch[1]) <= 90 and 0 < patch[2] <= 120):
        raise InputError("a patch is (longitude, latitude, width) in degrees, at most 120 wide, as in (96, 30, 20)")
    cubes, rows, patch = by_label(cubes, "plot_maps", "maps"), [], patch and (patch[0], patch[1], patch[2])
    if len(units := {unit_of(cube, "maps") for cube in cubes.values()}) > 1:
        raise InputError(f"plot_maps has one scale for all, but the maps are in {' and '.join(units)}: draw them apart")
    for label, cube in cubes.items():
        maps = split_maps(cube, split)
        if others := [dim for dim in maps.dims if dim not in (*_FIELD_DIMS, "cell")]:
            raise InputError(f"plot_maps draws one sky of each cube: pick it with isel({others[0]}=0)")
        rows.append(_masked_row(label, resolution_of(cube), maps, _masks(cube, patch), unit_of(cube, "maps"), patch))
    return comparison(rows)


def plot_differences(result: xr.Dataset) -> Figure:
    """Each pair's difference, from a `comparison` (Figs. 3 to 5 and 9 to 12)."""
    by_label(result, "plot_differences", "difference")
    masks = _masks(result)
    pairs = zip(result["pair"].values, result["difference"], strict=True)
    return comparison([_masked_row(difference_name(pair), "", maps, masks, "µK") for pair, maps in pairs])


def plot_masks(products: Results) -> Figure:
    """The `mask` of each product, and the share of the sky that it keeps (Figs. 1, 20, 25, 26 and 28)."""
    rows = []
    for label, product in by_label(products, "plot_masks", "mask").items():
        shown = zip(_masks(product).items(), np.atleast_1d(product["mask"].mean("cell")), strict=True)
        rows.append(
            {
                field or "T": Panel(joined([label, field, f"keeps {share:.1%}"]), image, "mask: 1 is kept")
                for (field, image), share in shown
            }
        )
    return comparison(rows, FRACTION)


def plot_channels(sky: xr.DataTree, *, stokes: str = "I", split: str = "full") -> Figure:
    """One Stokes parameter of every channel that has it."""
    panels = [
        Panel(
            joined([name, f"{cube.attrs['freq_ghz']:.4g} GHz", resolution_of(cube)]),
            pictures(split_maps(cube, split).sel(stokes=stokes)),
            f"{stokes}, µK_CMB",
        )
        for name, cube in sorted(channels_of(sky).items(), key=lambda item: item[1].attrs["freq_ghz"])
        if stokes in cube.indexes["stokes"] and "realization" not in cube.dims
    ]
    if not panels:
        raise InputError(f"plot_channels draws one sky, with a channel that has Stokes {stokes}: give one")
    return gallery(panels)


def plot_level(level: xr.Dataset) -> Figure:
    """The CMB, the foregrounds, their spectral parameters and χ² of one of Commander's levels: in I, or in Q."""
    by_label(level, "plot_level", "chi2")
    names = [name for name, variable in level.data_vars.items() if "units" in variable.attrs and name != "residual"]
    shown = level[[*names, "chi2"]].isel(stokes=[0]).drop_attrs(deep=False)
    temperatures = {
        name: shown[name].assign_attrs(units="K") for name in map(str, names) if name.endswith("_temperature")
    }
    return plot_product(shown.assign(temperatures))


def plot_product(products: Results) -> Figure:
    """Whatever maps some products hold, each on its own scale, but for masks, halves of the data and ensembles.

    Of more than 12 maps it draws the first Stokes parameter alone, and never more than 36.
    """
    found = [one for label, product in by_label(products, "plot_product").items() for one in _maps_in(label, product)]
    if len(found) > _MOST_WITH_POLARIZATION:
        found = [one for one in found if one.is_first_field]
    drawn = (Panel(one.title, pictures(one.values), one.quantity) for one in found)
    panels = list(itertools.islice((one for one in drawn if np.isfinite(one.image).any()), _MOST_PANELS))
    if not panels:
        raise InputError("plot_product needs a variable on `cell` that is neither an ensemble nor all NaN")
    return gallery(panels)


def map_names(product: xr.Dataset) -> list[str]:
    """The variables that `plot_product` draws."""
    return [
        str(name)
        for name, variable in product.data_vars.items()
        if "cell" in variable.dims and name not in _MASKS and not _DRAWS & set(variable.dims)
    ]


class _Map(NamedTuple):
    title: str
    values: xr.DataArray
    quantity: str
    is_first_field: bool


def _maps_in(label: str, product: xr.Dataset) -> Iterator[_Map]:
    for name in map_names(product):
        variable = product[name].isel(split=0, drop=True, missing_dims="ignore")
        dims = [dim for dim in variable.dims if dim != "cell"]
        for index in np.ndindex(*(variable.sizes[dim] for dim in dims)):
            place = dict(zip(dims, index, strict=True))
            words = {dim: str(variable[dim].values[at]) for dim, at in place.items()}
            fields = [words.pop(dim) for dim in _FIELD_DIMS if dim in words]
            title = joined([label, name != "maps" and name, *(f"{dim} {word}" for dim, word in words.items())])
            is_first = not any(place.get(dim) for dim in _FIELD_DIMS)
            yield _Map(title, variable.isel(place), joined([*fields, unit_of(product, name)]) or name, is_first)


def _by_field(maps: xr.DataArray, dims: Sequence[str], patch: Patch | None) -> dict[str, np.ndarray]:
    """The pictures along whichever of `dims` the maps have. One map alone may have no field."""
    dim = next((dim for dim in dims if dim in maps.coords), None)
    images = pictures(maps, patch)
    fields = np.atleast_1d(maps[dim]).tolist() if dim else [""]
    return dict(zip(fields, images.reshape(-1, *images.shape[-2:]), strict=True))


def _masks(product: xr.Dataset, patch: Patch | None = None) -> dict[str, np.ndarray]:
    return _by_field(product["mask"], ["mask_field"], patch) if "mask" in product else {}


def _masked_row(
    label: str, detail: str, maps: xr.DataArray, masks: Mapping[str, np.ndarray], unit: str, patch: Patch | None = None
) -> dict[str, Panel]:
    images, row = _by_field(maps, _FIELD_DIMS, patch), {}
    # A field that is blank by construction, as the I of a B-mode template, takes no room.
    filled = {field: image for field, image in images.items() if (np.abs(image) > 0).any()}
    for field, image in (filled or images).items():
        kept = masks.get("P" if field in ("Q", "U", "E", "B") else "T", masks.get("", 1)) > 0
        row[field] = Panel(joined([label, field, detail]), np.where(kept, image, np.nan), joined([field, unit]))
    return row

"""Half-sums and half-differences of data splits."""

from __future__ import annotations

from collections.abc import Iterable

import xarray as xr

from cubesep.cube.schema import PAIRS, as_cube, labels, split_maps, validate
from cubesep.errors import InputError


def pairs_in(splits: Iterable[str]) -> list[str]:
    """The pairs that have both their halves, the best estimate of the noise first.

    >>> pairs_in(["full", "hm1", "hm2", "hr1", "hr2", "yr1"])
    ['hr', 'hm']
    """
    present = set(splits)
    return [pair for pair in PAIRS if {f"{pair}1", f"{pair}2"} <= present]


def pairs_of(cube: xr.Dataset) -> list[str]:
    return pairs_in(cube["split"].values) if "split" in cube.dims else []


def half_sum(cube: xr.Dataset, pair: str) -> xr.DataArray:
    return (split_maps(cube, f"{pair}1") + split_maps(cube, f"{pair}2")) / 2


def half_difference(cube: xr.Dataset, pair: str) -> xr.DataArray:
    return (split_maps(cube, f"{pair}1") - split_maps(cube, f"{pair}2")) / 2


def halves(cube: xr.Dataset) -> xr.Dataset:
    """`half_sum` and `half_difference` (pair, ..., stokes, cell) of each pair of splits in a cube."""
    validate(cube := as_cube(cube), "the cube", any_unit=True)
    pairs = pairs_of(cube)
    if not pairs:
        raise InputError("half-sums and half-differences need a pair of splits, such as hm1 and hm2")
    sums = [half_sum(cube, pair) for pair in pairs]
    differences = [half_difference(cube, pair) for pair in pairs]
    result = cube.drop_dims("split").assign_coords(pair=labels(pairs))
    for name, maps in {"half_sum": sums, "half_difference": differences}.items():
        result[name] = xr.Variable.concat([one.variable for one in maps], "pair")
        result[name].attrs = dict(cube["maps"].attrs)
    return result

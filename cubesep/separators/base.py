"""What every method shares: a Separator is fitted once, and gives a Solution, a frozen linear operator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.distributed import futures_of, wait
from pydantic import Field

from cubesep.cube.lazy import harmonics, maps_of
from cubesep.cube.schema import channels_of, common_frame, labels, leading_labels, map_cube, on_healpix, split_maps
from cubesep.errors import InputError
from cubesep.options import Nside, Options
from cubesep.separators.resolution import FAINTEST_BEAM, Resolution, choose_resolution
from cubesep.sphere.windows import cut_or_padded, ratio


class Solution(ABC):
    """A fitted method. `dataset` holds all of it as plain arrays, and is what a store keeps.

    Every method's dataset has `transfer` (field, ell), `mask` (mask_field, cell), and `channel_lmax` (field, channel):
    the last multipole that it reads of each channel, or −1.
    """

    def __init__(self, dataset: xr.Dataset, fitted: Mapping[tuple[str, ...], da.Array] | None = None) -> None:
        self.dataset = dataset
        # The fit has already cleaned its own sky. That result is kept under the Dask names of its inputs.
        self._fitted = dict(fitted or {})

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.dataset[name]

    def __repr__(self) -> str:
        return f"{type(self).__name__} with {self.dataset!r}"

    @abstractmethod
    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        """Cleaned harmonics (..., field, lm), through `transfer`, from each channel's harmonics and 1/transfer."""

    def apply(self, maps: xr.DataTree) -> xr.Dataset:
        """Clean a sky with its splits, or an ensemble. Lazy; a sky also gets the confidence mask."""
        cubes = self._matching_cubes(maps)
        first = next(iter(cubes.values()))
        leading = leading_labels(first)
        if list(leading) == ["split"]:
            by_split = [{name: split_maps(cube, split) for name, cube in cubes.items()} for split in leading["split"]]
            alm = da.stack([self.clean(one, cubes) for one in by_split])
        else:
            alm = self.clean({name: cube["maps"] for name, cube in cubes.items()}, cubes)
        attrs = {name: self.dataset.attrs[name] for name in ("method", "fwhm_arcmin", "lmax")}
        cleaned = maps_of(alm, self.dataset.attrs["nside"])
        result = map_cube(cleaned, leading, self["transfer"].values, first.attrs["frame"], **attrs)
        if "realization" in leading:
            return result
        return result.assign(mask=self["mask"].isel(mask_field=slice(min(2, alm.shape[-2]))))

    def clean(self, maps: Mapping[str, xr.DataArray], cubes: Mapping[str, xr.Dataset]) -> da.Array:
        """Cleaned harmonics of each channel's `maps`, which carry the transfer functions of its cube."""
        alms, deconvolution = channel_harmonics(self["channel_lmax"], maps, cubes)
        if (key := fitted_key(alms, deconvolution)) in self._fitted:
            return self._fitted[key]
        return self.combine(alms, deconvolution)

    def persist(self) -> Solution:
        """Run the fit, leaving its arrays in memory or on the cluster."""
        lazy = [name for name, variable in self.dataset.data_vars.items() if variable.chunks]
        arrays = da.core.persist(*(self[str(name)].data for name in lazy), *self._fitted.values())
        if futures := futures_of(arrays):
            for future in wait(futures).done:
                if future.status != "finished":
                    future.result()
        variables = {name: self[str(name)].copy(data=array) for name, array in zip(lazy, arrays, strict=False)}
        return type(self)(self.dataset.assign(variables), dict(zip(self._fitted, arrays[len(lazy) :], strict=True)))

    def _matching_cubes(self, maps: xr.DataTree) -> dict[str, xr.Dataset]:
        given = channels_of(maps)
        cubes = {}
        for name, freq in zip(self["channel"].values, self["freq_ghz"].values, strict=True):
            if name not in given or not np.isclose(given[name].attrs["freq_ghz"], freq):
                raise InputError(f"the solution needs channel {name} at {freq:g} GHz, which these maps lack")
            cubes[name] = given[name]
            if leading_labels(given[name]) != leading_labels(next(iter(cubes.values()))):
                raise InputError(f"channels {next(iter(cubes))} and {name} must hold the same splits and realizations")
        common_frame({"the solution": self.dataset.attrs["frame"], "the maps": given[name].attrs["frame"]})
        return cubes


def channel_harmonics(
    channel_lmax: xr.DataArray, maps: Mapping[str, xr.DataArray], cubes: Mapping[str, xr.Dataset]
) -> tuple[list[da.Array], list[np.ndarray]]:
    """Each channel's harmonics, as far as a method reads them, and the windows that undo its transfer function."""
    polarized = any(one.sizes["stokes"] > 1 for one in maps.values())
    alms, deconvolution = [], []
    for name, limits in zip(channel_lmax["channel"].values, channel_lmax.values.T, strict=True):
        fields = 3 if polarized and limits[1:].max(initial=-1) >= 0 else 1
        if maps[name].sizes["stokes"] < fields:
            raise InputError(f"channel {name} has no Q and U, but the solution uses them: give them, or only I in all")
        lmax = int(limits.max())
        transfer = cut_or_padded(cubes[name]["transfer"].values[:fields], lmax)
        if any(row[2 : limit + 1].min() < FAINTEST_BEAM / 2 for row, limit in zip(transfer, limits, strict=False)):
            raise InputError(
                f"channel {name} must reach ℓ = {lmax} for this solution: give it the fitted Nside and beam"
            )
        alms.append(harmonics(maps[name], lmax, fields, f"channel {name}"))
        deconvolution.append(ratio(np.ones(1), transfer))
    return alms, deconvolution


def fitted_key(alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> tuple[str, ...]:
    return (*(alm.name for alm in alms), da.core.tokenize(deconvolution))


class Separator(Options, ABC):
    """A method and its options. `fit_mask` is a HEALPix RING map of weights from 0 to 1, at any Nside."""

    method: ClassVar[str]
    version: ClassVar[int]  # raised whenever the same input would give a different result
    solution_type: ClassVar[type[Solution]]

    nside: Nside | None = None
    fwhm_arcmin: float | None = Field(None, ge=0)
    lmax: int | None = Field(None, ge=2)
    polarization: bool = True
    fit_mask: Any = Field(None, exclude=True, repr=False)

    @abstractmethod
    def build(self, cubes: Mapping[str, xr.Dataset], resolution: Resolution, fields: int) -> Solution:
        """The unrun solution for the first `fields` of T, E, B, from cubes in order of frequency."""

    def fit(self, sky: xr.DataTree, *, compute: bool = True) -> Solution:
        """Fit the full-mission maps of a sky. With `compute=False` the graph is returned unrun."""
        cubes = dict(sorted(channels_of(sky).items(), key=lambda item: (item[1].attrs["freq_ghz"], item[0])))
        if any("realization" in cube.dims for cube in cubes.values()):
            raise InputError("fit takes one sky, not an ensemble: pick a realization with isel, or use apply")
        if len({cube.attrs["freq_ghz"] for cube in cubes.values()}) < 2:
            raise InputError(
                f"too few channels: {self.method} needs two or more frequencies, but has {', '.join(cubes)}"
            )
        polarized = [name for name, cube in cubes.items() if cube.sizes["stokes"] > 1 and self.polarization]
        if len({cubes[name].attrs["freq_ghz"] for name in polarized}) == 1:
            raise InputError(
                f"too few channels: only {', '.join(polarized)} has Q and U; "
                f"add another frequency, or set {self.method}'s polarization: false"
            )
        fields = 3 if polarized else 1
        solution = self.build(cubes, choose_resolution(cubes, fields, self.nside, self.fwhm_arcmin, self.lmax), fields)
        return solution.persist() if compute else solution

    def described(self, dataset: xr.Dataset, cubes: Mapping[str, xr.Dataset], resolution: Resolution) -> xr.Dataset:
        """Add the coordinates and attributes that every solution has."""
        freq = [cubes[name].attrs["freq_ghz"] for name in dataset["channel"].values]
        dataset = dataset.assign_coords(freq_ghz=("channel", freq), ell=np.arange(resolution.lmax + 1))
        dataset["transfer"] = (("field", "ell"), resolution.transfer[: dataset.sizes["field"]])
        return dataset.assign_attrs(method=self.method, options=self.model_dump_json(), **resolution._asdict())


def with_mask(dataset: xr.Dataset, mask: da.Array, frame: str) -> xr.Dataset:
    dataset = dataset.assign_coords(mask_field=labels("TP"[: len(mask)]))
    return on_healpix(dataset.assign(mask=(("mask_field", "cell"), mask)), frame)

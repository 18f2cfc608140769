"""A fitted method: one linear operator for the sky, its splits, its components and every realization."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import dask.array as da
import numpy as np
import xarray as xr
from dask.distributed import futures_of, wait

from cubesep.cube.lazy import as_lazy, harmonics, lazy_cube, map_rows, maps_of, task, whole_block
from cubesep.cube.schema import channels_of, common_frame, leading_labels, map_cube, split_maps
from cubesep.errors import InputError, unknown_name
from cubesep.separators.coverage import Coverage, as_footprints, extended, within
from cubesep.separators.resolution import FAINTEST_BEAM, shared_lmax
from cubesep.sphere.alm import alm_size
from cubesep.sphere.windows import cut_or_padded, reciprocal

Role = Literal["sky", "component", "simulation"]
Maps = Mapping[str, xr.DataArray]
Cubes = Mapping[str, xr.Dataset]
_SAMPLED_PIXELS, _SCANNED_PIXELS = 48, 49152


class Solution(ABC):
    """A fitted method. `dataset` holds all of it as plain arrays, and is what a store keeps.

    Every method's dataset has `transfer` (field, ell), `mask` (mask_field, cell), and `channel_lmax` (field, channel):
    the last multipole that it reads of each channel, or −1. See `with_offset` for `gain` and `offset`.
    """

    def __init__(self, dataset: xr.Dataset, cleaned: da.Array | None = None, cleaned_key: str = "") -> None:
        self.dataset = dataset
        # A fit has already cleaned its own sky. Those harmonics are kept, with the Dask names of its inputs.
        self._fitted, self._fitted_key = cleaned, cleaned_key

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.dataset[name]

    def __repr__(self) -> str:
        return f"{type(self).__name__} with {self.dataset!r}"

    @abstractmethod
    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        """Cleaned harmonics (..., field, lm), through `transfer`, from each channel's harmonics and 1/transfer."""

    def read(self, maps: Maps, cubes: Cubes) -> tuple[list[da.Array], list[np.ndarray]]:
        """What `combine` takes, from each channel's `maps`, which carry the transfer functions of its cube."""
        return channel_harmonics(self["channel_lmax"], self.edited(maps), cubes)

    def edited(self, maps: Maps) -> Maps:
        """A first linear step, on the channels' pixels."""
        footprints = self.footprints
        return maps if footprints is None else {name: extended(one, footprints) for name, one in maps.items()}

    @property
    def footprints(self) -> Any:
        """Delayed; None if the fitted sky is known to be whole, which saves the tasks."""
        if "footprint" not in self.dataset or (self["is_partial"].chunks is None and not self["is_partial"]):
            return None
        return task(as_footprints, self.frozen("footprint"))

    def of_sky(self, coverage: Coverage) -> Self:
        """With the fitted sky's footprint and, if it has an offset, a `sample` by which to know it again."""
        cubes = {name: coverage.as_given[name] for name in self["channel"].values}
        dataset, first = self.dataset.assign(coverage.variables()), next(iter(cubes.values()))
        if "offset" in dataset:
            shape = (first.sizes.get("split", 1), first.sizes["stokes"], _SAMPLED_PIXELS)
            dims = ("fitted_split", "sampled_stokes", "sampled_cell")
            dataset["sample"] = dims, da.from_delayed(_samples(first), shape, np.float32)
        return type(self)(dataset, self._fitted, _key(full_maps(cubes), cubes))

    def to_store(self) -> xr.Dataset:
        """The dataset, and the harmonics of the fitted sky's full mission if the fit made them."""
        return (
            self.dataset
            if self._fitted is None
            else self.dataset.assign(fitted_harmonics=(("field", "lm"), self._fitted))
        )

    @classmethod
    def from_store(cls, dataset: xr.Dataset, fitted_sky: xr.DataTree) -> Self:
        """A solution that need not clean again the very sky that it was fitted to."""
        if "fitted_harmonics" not in dataset:
            return cls(dataset)
        cubes = cls(dataset).matching_cubes(fitted_sky)
        return cls(dataset, dataset["fitted_harmonics"].data, _key(full_maps(cubes), cubes))

    @property
    def target(self) -> str:
        return self.dataset.attrs.get("target", "cmb")

    def outputs(self) -> dict[str, Solution]:
        """The operators that each give one cube, by what their products' names add to the label."""
        return {"": self}

    def finish(self, maps: da.Array) -> da.Array:
        """A last linear step, on the output's pixels."""
        return maps

    def product_kinds(self) -> dict[str, str]:
        """What else the method makes of the sky that it was fitted to: each product's name, and its kind."""
        return {}

    def product(self, name: str, sky: xr.DataTree) -> xr.Dataset:
        """One of `product_kinds`, lazily, from the subclass's method `_<kind>(rest of the name, cubes)`."""
        if name not in (kinds := self.product_kinds()):
            raise unknown_name("product", name, kinds)
        cubes = self.matching_cubes(sky)
        if any("realization" in cube.dims for cube in cubes.values()) or (
            self.dataset.sizes["field"] > max(cube.sizes["stokes"] for cube in cubes.values())
        ):
            raise InputError(f"{name} is made from the sky that was fitted: give that, with all its Stokes parameters")
        return getattr(self, f"_{kinds[name]}")(name.removeprefix(f"{kinds[name]}_"), cubes)

    def summary(self) -> str:
        """What a user must know of the computed fit, if anything."""
        return ""

    def apply(self, maps: xr.DataTree, *, role: Role | None = None) -> xr.Dataset:
        """Clean a sky with its splits, or an ensemble. Lazy; a sky also gets the confidence mask.

        The fitted "sky" and its splits get the fitted gains and offsets, a "component" of it the gains alone, and a
        "simulation" neither. By default the maps themselves tell which they are.
        """
        if role not in (None, *Role.__args__):  # type: ignore[attr-defined]
            raise unknown_name("role", str(role), Role.__args__)  # type: ignore[attr-defined]
        cubes = self.matching_cubes(maps)
        first = next(iter(cubes.values()))
        leading = leading_labels(first)
        role = role or (
            "simulation" if "realization" in leading else "component" if "component" in first.attrs else None
        )
        if list(leading) == ["split"]:
            by_split = [{name: split_maps(cube, split) for name, cube in cubes.items()} for split in leading["split"]]
            alm = da.stack([self.clean(one, cubes, role) for one in by_split])
        else:
            alm = self.clean({name: cube["maps"] for name, cube in cubes.items()}, cubes, role)
        result = self.cube(self.finish(maps_of(alm, self.dataset.attrs["nside"])), leading, self["transfer"].values)
        if "realization" in leading:
            return result
        result.attrs |= {"lensed": first.attrs["lensed"]} if "lensed" in first.attrs else {}
        return result.assign(mask=self["mask"].isel(mask_field=slice(min(2, alm.shape[-2]))))

    def cube(self, maps: da.Array, leading: Mapping[str, Any], transfer: np.ndarray, **more: Any) -> xr.Dataset:
        attrs = {
            name: self.dataset.attrs[name]
            for name in ("method", "fwhm_arcmin", "lmax", "target", "unit", "channel", "freq_ghz")
            if name in self.dataset.attrs
        }
        if (footprints := self.footprints) is not None:
            maps = within(maps, footprints)
        return map_cube(maps, leading, transfer, self.dataset.attrs["frame"], **(attrs | more))

    def clean(self, maps: Maps, cubes: Cubes, role: Role | None = "simulation") -> da.Array:
        """The cleaned harmonics of each channel's `maps`."""
        corrected = "offset" in self.dataset
        if self._fitted is not None and (role in (None, "sky") or not corrected):  # noqa: SIM102
            if _key(maps, cubes) == self._fitted_key:
                return self._fitted
        alms, deconvolution = self.read(maps, cubes)
        if role == "simulation" or not corrected:
            return self.combine(alms, deconvolution)
        applies = role is not None or task(_is_among, _samples(cubes[self["channel"].values[0]]), self.frozen("sample"))
        if "gain" in self.dataset:
            alms = calibrated(alms, task(np.where, applies, self.frozen("gain"), 1))
        cleaned = self.combine(alms, deconvolution)
        if role == "component":
            return cleaned
        offset = task(np.multiply, self.frozen("offset"), applies)
        return map_rows(_with_offset, cleaned.shape[-2:], np.complex64, cleaned, offset)

    def frozen(self, name: str) -> Any:
        """One of the dataset's arrays, as a task's argument."""
        return whole_block(da.asarray(self[name].data))

    def for_each_sky(self, clean: Callable[..., np.ndarray], alms: Sequence[da.Array], frozen: Any) -> da.Array:
        """`clean(frozen, [each channel's harmonics])` for one sky, or for each of an ensemble."""
        shape = (max(alm.shape[-2] for alm in alms), alm_size(self.dataset.attrs["lmax"]))
        return map_rows(_clean_batch, shape, np.complex64, *alms, frozen, clean=clean)

    def persist(self) -> Self:
        """Run the fit, leaving its arrays in memory or on the cluster."""
        lazy = [name for name, variable in self.dataset.data_vars.items() if variable.chunks is not None]
        kept = [] if self._fitted is None else [self._fitted]
        arrays = da.core.persist(*(self[str(name)].data for name in lazy), *kept)
        if futures := futures_of(arrays):
            for future in wait(futures).done:
                if future.status != "finished":
                    future.result()
        variables = {name: self[str(name)].copy(data=array) for name, array in zip(lazy, arrays, strict=False)}
        variables |= {name: one.compute() for name, one in variables.items() if not one.ndim}
        return type(self)(self.dataset.assign(variables), arrays[-1] if kept else None, self._fitted_key)

    def matching_cubes(self, maps: xr.DataTree) -> dict[str, xr.Dataset]:
        given = channels_of(maps)
        cubes = {}
        for name, freq in zip(self["channel"].values, self["freq_ghz"].values, strict=True):
            if name not in given or not np.isclose(given[name].attrs["freq_ghz"], freq):
                raise InputError(f"the solution needs channel {name} at {freq:g} GHz, which these maps lack")
            cubes[name] = lazy_cube(given[name])
            if leading_labels(given[name]) != leading_labels(next(iter(cubes.values()))):
                raise InputError(f"channels {next(iter(cubes))} and {name} must hold the same splits and realizations")
        common_frame({"the solution": self.dataset.attrs["frame"], "the maps": given[name].attrs["frame"]})
        return cubes


def full_maps(cubes: Cubes) -> dict[str, xr.DataArray]:
    return {name: split_maps(cube) for name, cube in cubes.items()}


def channel_harmonics(channel_lmax: xr.DataArray, maps: Maps, cubes: Cubes) -> tuple[list[da.Array], list[np.ndarray]]:
    """Each channel's harmonics, as far as a method reads them, and the windows that undo its transfer function."""
    polarized = any(one.sizes["stokes"] > 1 for one in maps.values())
    alms, deconvolution = [], []
    for name, limits in zip(channel_lmax["channel"].values, channel_lmax.values.T, strict=True):
        fields = 3 if polarized and limits[1:].max(initial=-1) >= 0 else 1
        if maps[name].sizes["stokes"] < fields:
            raise InputError(f"channel {name} has no Q and U, but the solution uses them: give them, or only I in all")
        lmax = int(limits.max())
        transfer = cut_or_padded(cubes[name]["transfer"].values[:fields], lmax)
        rows = zip(transfer, limits, strict=False)
        if any(row[2 : limit + 1].min(initial=1) < FAINTEST_BEAM / 2 for row, limit in rows):
            raise InputError(
                f"channel {name} must reach ℓ = {lmax} for this solution: give it the fitted Nside and beam"
            )
        shared = shared_lmax(cubes[name], lmax, int(channel_lmax.values.max()))
        alms.append(harmonics(maps[name], lmax, fields, f"channel {name}", shared))
        deconvolution.append(reciprocal(transfer))
    return alms, deconvolution


def _key(maps: Maps, cubes: Cubes) -> str:
    return da.core.tokenize([(as_lazy(one).name, cubes[name]["transfer"].values) for name, one in maps.items()])


def calibrated(alms: Sequence[da.Array], gain: Any) -> list[da.Array]:
    """Each channel's harmonics over its delayed gain."""
    return [map_rows(_over_gain, alm.shape[-2:], np.complex64, alm, gain, channel=c) for c, alm in enumerate(alms)]


def with_offset(dataset: xr.Dataset, offset: Any) -> xr.Dataset:
    """Add what belongs to the fitted sky alone, beside the `gain` by which each channel is divided, if there is one.

    The delayed `offset` (field, lm) is what all the fitted monopoles, source fluxes and fills add to the output.
    """
    offset = da.from_delayed(offset, (dataset.sizes["field"], alm_size(dataset.attrs["lmax"])), np.complex64)
    return dataset.assign(offset=(("field", "lm"), offset))


def _samples(cube: xr.Dataset) -> Any:
    """A few delayed pixels (split, stokes, pixel) of a sky."""
    maps = as_lazy(cube["maps"])
    sparse = maps[..., :: max(1, maps.shape[-1] // _SCANNED_PIXELS)].astype(np.float32)
    return task(_evenly_observed, whole_block(sparse.reshape(-1, *sparse.shape[-2:])))


def _evenly_observed(maps: np.ndarray) -> np.ndarray:
    """The places depend on the footprint alone, and not on the holes of a split."""
    pixels = np.flatnonzero((np.nan_to_num(maps[:, 0]) != 0).any(axis=0))
    pixels = pixels if 0 < pixels.size < 0.99 * maps.shape[-1] else np.arange(maps.shape[-1])
    return np.nan_to_num(maps[..., pixels[np.arange(_SAMPLED_PIXELS) * pixels.size // _SAMPLED_PIXELS]])


def _is_among(samples: np.ndarray, known: np.ndarray) -> bool:
    """Whether any split is one of the fitted sky's, but for a constant, a few pixels, or changes of under 2%."""
    stokes = min(samples.shape[1], known.shape[1])
    apart, spread = (
        np.median(np.abs(values - np.median(values, axis=-1, keepdims=True)), axis=-1)
        for values in (samples[:, None, :stokes] - known[:, :stokes], known[:, :stokes])
    )
    return bool((apart < 0.02 * spread).any())


def _over_gain(alm: np.ndarray, gain: np.ndarray, *, channel: int) -> np.ndarray:
    return alm if gain[channel] == 1 else alm / np.float32(gain[channel])


def _with_offset(alm: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return alm + offset[: alm.shape[-2]]


def _clean_batch(*arguments: Any, clean: Callable[..., np.ndarray]) -> np.ndarray:
    *alms, frozen = arguments
    skies = [clean(frozen, [alm[index] for alm in alms]) for index in np.ndindex(alms[0].shape[:-2])]
    return np.reshape(skies if len(skies) > 1 else skies[0], (*alms[0].shape[:-2], *skies[0].shape))

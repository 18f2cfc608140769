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
from cubesep.separators.resolution import FAINTEST_BEAM
from cubesep.sphere.alm import alm_size
from cubesep.sphere.windows import cut_or_padded, ratio

Role = Literal["sky", "component", "simulation"]
Maps = Mapping[str, xr.DataArray]
Cubes = Mapping[str, xr.Dataset]
_SAMPLED_PIXELS = 48


class Solution(ABC):
    """A fitted method. `dataset` holds all of it as plain arrays, and is what a store keeps.

    Every method's dataset has `transfer` (field, ell), `mask` (mask_field, cell), and `channel_lmax` (field, channel):
    the last multipole that it reads of each channel, or −1. See `with_corrections` for `gain` and `offset`.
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

    def read(self, maps: Maps, cubes: Cubes) -> tuple[list[da.Array], list[np.ndarray]]:
        """What `combine` takes, from each channel's `maps`, which carry the transfer functions of its cube."""
        return channel_harmonics(self["channel_lmax"], maps, cubes)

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
        return result.assign(mask=self["mask"].isel(mask_field=slice(min(2, alm.shape[-2]))))

    def cube(self, maps: da.Array, leading: Mapping[str, Any], transfer: np.ndarray, **more: Any) -> xr.Dataset:
        attrs = {name: self.dataset.attrs[name] for name in ("method", "fwhm_arcmin", "lmax")}
        return map_cube(maps, leading, transfer, self.dataset.attrs["frame"], **(attrs | more))

    def clean(self, maps: Maps, cubes: Cubes, role: Role | None = "simulation") -> da.Array:
        """The cleaned harmonics of each channel's `maps`."""
        alms, deconvolution = self.read(maps, cubes)
        corrected = "offset" in self.dataset
        if (key := fitted_key(alms, deconvolution)) in self._fitted and (role in (None, "sky") or not corrected):
            return self._fitted[key]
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
        arrays = da.core.persist(*(self[str(name)].data for name in lazy), *self._fitted.values())
        if futures := futures_of(arrays):
            for future in wait(futures).done:
                if future.status != "finished":
                    future.result()
        variables = {name: self[str(name)].copy(data=array) for name, array in zip(lazy, arrays, strict=False)}
        return type(self)(self.dataset.assign(variables), dict(zip(self._fitted, arrays[len(lazy) :], strict=True)))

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
        alms.append(harmonics(maps[name], lmax, fields, f"channel {name}"))
        deconvolution.append(ratio(np.ones(1), transfer))
    return alms, deconvolution


def fitted_key(alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> tuple[str, ...]:
    return (*(alm.name for alm in alms), da.core.tokenize(deconvolution))


def calibrated(alms: Sequence[da.Array], gain: Any) -> list[da.Array]:
    """Each channel's harmonics over its delayed gain."""
    return [map_rows(_over_gain, alm.shape[-2:], np.complex64, alm, gain, channel=c) for c, alm in enumerate(alms)]


def with_corrections(dataset: xr.Dataset, offset: Any, cubes: Cubes) -> xr.Dataset:
    """Add what belongs to the fitted sky alone, and a `sample` of its splits' pixels by which to know it again.

    Each channel is divided by its `gain`, if there is one. The delayed `offset` (field, lm) is what all the fitted
    monopoles, source fluxes and fills add to the output.
    """
    first = cubes[dataset["channel"].values[0]]
    shape = (first.sizes.get("split", 1), first.sizes["stokes"], _SAMPLED_PIXELS)
    sample = xr.Variable(
        ("fitted_split", "sampled_stokes", "sampled_cell"), da.from_delayed(_samples(first), shape, np.float32)
    )
    offset = da.from_delayed(offset, (dataset.sizes["field"], alm_size(dataset.attrs["lmax"])), np.complex64)
    return dataset.assign(offset=(("field", "lm"), offset), sample=sample)


def _samples(cube: xr.Dataset) -> Any:
    """A few delayed pixels (split, stokes, pixel) of a sky."""
    maps = as_lazy(cube["maps"])
    sparse = maps[..., :: maps.shape[-1] // _SAMPLED_PIXELS].astype(np.float32)
    return whole_block(sparse.reshape(-1, *sparse.shape[-2:]))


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

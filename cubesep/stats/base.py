"""What every analysis shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy
from cubesep.cube.masks import own_masks
from cubesep.cube.schema import common_frame, split_maps, validate
from cubesep.errors import InputError
from cubesep.options import Options
from cubesep.stats.gaps import Gaps

_FEWEST_REALIZATIONS = 3


class Analysis(Options, ABC):
    """An analysis and its options. It makes the product `<analysis>_<method>` from that method's `needs`."""

    analysis: ClassVar[str]
    version: ClassVar[int]  # raised whenever the same input would give a different result
    needs: ClassVar[tuple[str, ...]]  # kinds of product, in the order that `run` takes them
    # Keywords of `run` that a recipe fills if it can: "sky", "truth", "components", "maps", "weights",
    # "mc_cmb", "mc_noise" and "template".
    wants: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def run(self, *products: Any, mask: Any = None) -> xr.Dataset:
        """The lazy result. `mask` is one HEALPix map, or a mapping with one for T and one for P."""

    def builds_on(self) -> Analysis | None:
        """The analysis whose product is all that this one `needs`, with the options to use if a recipe lacks it."""
        return None

    def takes_components(self, names: Collection[str]) -> bool:
        """Whether these cleaned components of a simulated sky are of use, if it `wants` them."""
        return True

    def takes_template(self, simulated: xr.Dataset) -> bool:
        """Whether that product of the fiducial simulation can be the "template" that it `wants`."""
        return True

    def working_bytes(self, first: xr.Dataset) -> int:
        """What one task holds beside its inputs and a few copies of them, given the first product that it `needs`."""
        return 0

    def by_products(self) -> dict[str, Callable[[xr.Dataset], xr.Dataset]]:
        """The other products `<kind>_<method>` that a run makes of the result, by their kind."""
        return {}

    def summary(self, result: xr.Dataset) -> str:
        """What a run says of the computed result, if anything."""
        return ""


class JointAnalysis(Analysis, ABC):
    """An analysis of all the CMB maps of one sky together, by their labels. Its one product has the analysis's name."""

    needs: ClassVar[tuple[str, ...]] = ("cmb",)

    def checked(self, cmbs: Mapping[str, xr.Dataset]) -> Mapping[str, xr.Dataset]:
        """The maps, each with zeros outside its footprint."""
        cubes = [] if isinstance(cmbs, xr.Dataset) or not isinstance(cmbs, Mapping) else list(cmbs.values())
        if not cubes or not all(isinstance(cube, xr.Dataset) and "realization" not in cube.dims for cube in cubes):
            raise InputError(f'{self.analysis} takes single CMB maps by their labels, as in {{"nilc": cmb}}')
        for label, cube in cmbs.items():
            validate(cube, label)
        return {
            label: Gaps(own_masks(cube, cube.sizes["stokes"]), cube).zeroed_cube(cube) for label, cube in cmbs.items()
        }


def paired_maps(
    analysis: str, cmb: xr.Dataset, mc_cmb: xr.Dataset, mc_noise: xr.Dataset | None
) -> tuple[da.Array, da.Array, da.Array]:
    """The checked full-mission maps of a sky and of its CMB and noise realizations, in the Stokes parameters of all.

    With no `mc_noise`, `mc_cmb` is the whole simulation.
    """
    if mc_cmb is None:
        raise InputError(f"{analysis} needs an ensemble: give mc_cmb, and mc_noise unless that holds the noise too")
    check_alike(cmb, mc_cmb=mc_cmb, **({} if mc_noise is None else {"mc_noise": mc_noise}))
    cubes = [cmb, mc_cmb, *([] if mc_noise is None else [paired_noise(mc_cmb, mc_noise)])]
    check_size(analysis, mc_cmb)
    stokes = min(cube.sizes["stokes"] for cube in cubes)
    data, signal, *noise = (as_lazy(split_maps(cube).isel(stokes=slice(stokes))) for cube in cubes)
    return data, signal, noise[0] if noise else da.zeros_like(signal)


def paired_noise(mc_cmb: xr.Dataset, mc_noise: xr.Dataset) -> xr.Dataset:
    """The noise realizations in the order of the CMB's."""
    numbers, own = mc_cmb["realization"].values, mc_noise["realization"].values
    check_paired(numbers, own)
    return mc_noise if np.array_equal(numbers, own) else mc_noise.sel(realization=numbers)


def component_maps(cmb: xr.Dataset, name: str, cube: xr.Dataset, stokes: int) -> da.Array:
    """The checked maps of one cleaned component, with zeros for any Q and U that it lacks."""
    validate(cube, f"component {name}")
    check_same_resolution(cmb, cube, f"component {name}")
    own = as_lazy(split_maps(cube))[:stokes]
    return own if len(own) == stokes else da.pad(own, ((0, 2), (0, 0)))


def check_size(analysis: str, *ensembles: xr.Dataset) -> None:
    if (count := min(ensemble.sizes["realization"] for ensemble in ensembles)) < _FEWEST_REALIZATIONS:
        raise InputError(f"{analysis} needs {_FEWEST_REALIZATIONS} or more realizations, but has {count}")


def check_paired(cmb: Iterable[int], noise: Iterable[int]) -> None:
    """Realization n of the CMB goes with realization n of the noise."""
    numbers = {"CMB": set(cmb), "noise": set(noise)}
    for has, lacks in (("CMB", "noise"), ("noise", "CMB")):
        if lone := sorted(numbers[has] - numbers[lacks]):
            raise InputError(
                f"the monte_carlo ensembles cannot be paired: realization {lone[0]} ({len(lone)} in all) has {has} "
                f"but no {lacks}; add the files, or choose a range that both have with --realizations A:B"
            )


def check_alike(cmb: xr.Dataset, **ensembles: xr.Dataset) -> None:
    """An ensemble tests a map only if both have the same pixels, beam, filter and frame."""
    validate(cmb, "the CMB map")
    if "realization" in cmb.dims:
        raise InputError("the CMB map is an ensemble: pick one sky with isel(realization=0, drop=True)")
    for name, ensemble in ensembles.items():
        validate(ensemble, name)
        if "realization" not in ensemble.dims:
            raise InputError(f"{name} is not an ensemble: it has no realization dimension")
        check_same_resolution(cmb, ensemble, name)


def check_same_resolution(cmb: xr.Dataset, other: xr.Dataset, name: str) -> None:
    common_frame({"the CMB map": cmb.attrs["frame"], name: other.attrs["frame"]})
    fields = min(cmb.sizes["field"], other.sizes["field"])
    own, its = cmb["transfer"].values[:fields], other["transfer"].values[:fields]
    if other.sizes["cell"] != cmb.sizes["cell"]:
        fault = f"Nside ({other.attrs['nside']}, not {cmb.attrs['nside']})"
    elif own.shape != its.shape or not np.allclose(own[0], its[0]):
        fault = "its beam or band limit"
    elif not np.allclose(own, its):
        fault = "its filter or beam on E and B"
    else:
        return
    raise InputError(f"{name} differs from the CMB map in {fault}: pass both through one solution and one downgrade")

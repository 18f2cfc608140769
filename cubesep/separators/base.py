"""What every method shares: a Separator is fitted once, and gives a Solution, a frozen linear operator."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_cube, task, whole_block
from cubesep.cube.schema import channels_of, labels, mask_fields, on_healpix
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.errors import InputError, unknown_name
from cubesep.options import HighPass, Listed, Nside, Options
from cubesep.separators.coverage import Coverage
from cubesep.separators.resolution import Resolution, choose_resolution
from cubesep.separators.solution import Solution
from cubesep.sphere.healpix import npix_of, pixel_arcmin
from cubesep.sphere.resample import wholly_inside

_MARGIN_IN_BEAMS = 2


def array_option() -> Any:
    """An option that is a map or a table in Python, and a file in a recipe."""
    return Field(None, exclude=True, repr=False)


class Separator(Options, ABC):
    """A method and its options. `fit_mask` is a HEALPix RING map of weights from 0 to 1, at any Nside."""

    method: ClassVar[str]
    version: ClassVar[int]  # raised whenever the same input would give a different result
    solution_type: ClassVar[type[Solution]]
    files: ClassVar[Mapping[str, str]] = {"fit_mask": "mask", "footprint": "mask"}  # the array options' kinds of file
    by_channel: ClassVar[tuple[str, ...]] = ()  # those that can differ between T and P, and between channels
    # An array option, and the product of another method that a run gives it if there is one.
    borrows: ClassVar[Mapping[str, str]] = {}

    channels: Annotated[tuple[str, ...], Listed] | None = None
    nside: Nside | None = None
    fwhm_arcmin: float | None = Field(None, ge=0)
    lmax: int | None = Field(None, ge=2)
    polarization: bool = True
    high_pass: HighPass | None = None
    fit_mask: Any = array_option()
    footprint: Any = array_option()
    margin_arcmin: float | None = Field(None, gt=0, le=1800)
    refit: bool = False

    @abstractmethod
    def build(
        self, cubes: Mapping[str, xr.Dataset], resolution: Resolution, fields: int, coverage: Coverage
    ) -> Solution:
        """The unrun solution for the first `fields` of T, E, B, from whole-sky cubes in order of frequency."""

    @property
    def is_polarized(self) -> bool:
        return self.polarization

    def fit(self, sky: xr.DataTree, *, compute: bool = True) -> Solution:
        """Fit the full-mission maps of a sky. With `compute=False` the graph is returned unrun."""
        given = channels_of(sky)
        check_known(self.channels or (), given)
        cubes = {
            name: lazy_cube(given[name])
            for name in sorted(self.channels or given, key=lambda name: (given[name].attrs["freq_ghz"], name))
        }
        if any("realization" in cube.dims for cube in cubes.values()):
            raise InputError("fit takes one sky, not an ensemble: pick a realization with isel, or use apply")
        if len({cube.attrs["freq_ghz"] for cube in cubes.values()}) < 2:
            raise InputError(
                f"too few channels: {self.method} needs two or more frequencies, but has {', '.join(cubes)}"
            )
        polarized = [name for name, cube in cubes.items() if cube.sizes["stokes"] > 1 and self.is_polarized]
        if len({cubes[name].attrs["freq_ghz"] for name in polarized}) == 1:
            raise InputError(
                f"too few channels: only {', '.join(polarized)} has Q and U; "
                f"add another frequency, or set {self.method}'s polarization: false"
            )
        fields = 3 if polarized else 1
        resolution = choose_resolution(cubes, fields, self.nside, self.fwhm_arcmin, self.lmax)
        if self.high_pass and self.high_pass[1] > resolution.lmax:
            raise InputError(
                f"high_pass ends at ℓ = {self.high_pass[1]}, beyond the output's ℓmax of {resolution.lmax}"
            )
        margin = self.margin_arcmin or _MARGIN_IN_BEAMS * max(resolution.fwhm_arcmin, pixel_arcmin(resolution.nside))
        coverage = Coverage(cubes, len(mask_fields(fields)), self.fit_mask, margin, self.footprint)
        solution = self.build(coverage.cubes, resolution._replace(high_pass=self.high_pass or ()), fields, coverage)
        solution = solution.of_sky(coverage)
        if compute:
            solution = solution.persist()
            if note := solution.summary():
                warnings.warn(f"{self.method}: {note}", stacklevel=2)
        return solution

    def described(self, dataset: xr.Dataset, cubes: Mapping[str, xr.Dataset], resolution: Resolution) -> xr.Dataset:
        """Add the coordinates and attributes that every solution has."""
        freq = [cubes[name].attrs["freq_ghz"] for name in dataset["channel"].values]
        dataset = dataset.assign_coords(freq_ghz=("channel", freq), ell=np.arange(resolution.lmax + 1))
        dataset = dataset.assign_coords(mask_field=labels(mask_fields(dataset.sizes["field"])))
        dataset["transfer"] = (("field", "ell"), resolution.transfer[: dataset.sizes["field"]])
        attrs = {**resolution._asdict(), "high_pass": list(resolution.high_pass)}
        return dataset.assign_attrs(method=self.method, options=self.model_dump_json(), **attrs)


def check_known(names: Sequence[str], channels: Mapping[str, Any]) -> None:
    for name in names:
        if name not in channels:
            raise unknown_name("channel", name, channels)


def cleaned_noise(solution: Solution, cubes: Mapping[str, xr.Dataset]) -> Any:
    """The delayed harmonics of the best half-difference through a solution; None if the sky has no splits."""
    pairs = [pair for pair in pairs_of(next(iter(cubes.values()))) if all(pair in pairs_of(c) for c in cubes.values())]
    if not pairs:
        return None
    return whole_block(solution.clean({name: half_difference(cube, pairs[0]) for name, cube in cubes.items()}, cubes))


def with_mask(dataset: xr.Dataset, masks: Any, coverage: Coverage) -> xr.Dataset:
    """Add the delayed confidence masks (mask_field, cell), if any, less the pixels that a channel lacks."""
    nside, names = dataset.attrs["nside"], dataset["channel"].values.tolist()
    kept = task(_kept_by_all, masks, [coverage.kept(group, names) for group in range(coverage.groups)], nside)
    mask = (("mask_field", "cell"), da.from_delayed(kept, (coverage.groups, npix_of(nside)), bool))
    return on_healpix(dataset.assign(mask=mask), coverage.as_given[names[0]].attrs["frame"])


def _kept_by_all(masks: np.ndarray | None, observed: Sequence[np.ndarray | None], nside: int) -> np.ndarray:
    kept = np.array([np.ones(npix_of(nside), bool) if one is None else wholly_inside(one, nside) for one in observed])
    return kept if masks is None else kept & masks

"""What every analysis shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import lazy_mask, task, whole_block
from cubesep.cube.schema import MASK_FIELDS, common_frame, mask_fields, validate
from cubesep.errors import InputError, unknown_name
from cubesep.options import Options
from cubesep.sphere.healpix import nside_of
from cubesep.sphere.resample import MASK_THRESHOLD, pixel_means

_FEWEST_REALIZATIONS = 3


class Analysis(Options, ABC):
    """An analysis and its options. It makes the product `<analysis>_<method>` from that method's `needs`."""

    analysis: ClassVar[str]
    version: ClassVar[int]  # raised whenever the same input would give a different result
    needs: ClassVar[tuple[str, ...]]  # kinds of product, in the order that `run` takes them

    @abstractmethod
    def run(self, *products: Any, mask: Any = None) -> xr.Dataset:
        """The lazy result. `mask` is one HEALPix map, or a mapping with one for T and one for P."""

    def summary(self, result: xr.Dataset) -> str:
        """What a run says of the computed result, if anything."""
        return ""


def analysis_masks(cmb: xr.Dataset, mask: Any, stokes: int) -> Any:
    """The delayed masks (mask_field, cell) of the sky that both the method and the user keep."""
    fields = mask_fields(stokes)
    if isinstance(mask, xr.DataArray) and "mask_field" in mask.dims:
        mask = {name: mask.sel(mask_field=name) for name in mask["mask_field"].values}
    given = mask if isinstance(mask, Mapping) else dict.fromkeys(fields, mask)
    for name in given:
        if name not in MASK_FIELDS:
            raise unknown_name("mask field", name, MASK_FIELDS)
    shape = (len(fields), cmb.sizes["cell"])
    confidence = da.asarray(cmb["mask"].data[: len(fields)] != 0) if "mask" in cmb else da.ones(shape, dtype=bool)
    return task(_kept_by_both, whole_block(confidence), [lazy_mask(given.get(name), f"mask {name}") for name in fields])


def _kept_by_both(confidence: np.ndarray, given: Sequence[np.ndarray | None]) -> np.ndarray:
    nside = nside_of(confidence.shape[1])
    pairs = zip(confidence, given, strict=True)
    return np.array(
        [mask if own is None else mask & (pixel_means(own, nside) >= MASK_THRESHOLD) for mask, own in pairs]
    )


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
    """An ensemble tests a map only if both have the same pixels, beam and frame."""
    validate(cmb, "the CMB map")
    for name, ensemble in ensembles.items():
        validate(ensemble, name)
        if "realization" not in ensemble.dims:
            raise InputError(f"{name} is not an ensemble: it has no realization dimension")
        common_frame({"the CMB map": cmb.attrs["frame"], name: ensemble.attrs["frame"]})
        own, other = cmb["transfer"].values[0], ensemble["transfer"].values[0]
        if ensemble.sizes["cell"] != cmb.sizes["cell"] or own.shape != other.shape or not np.allclose(own, other):
            raise InputError(f"{name} differs from the CMB map in Nside or beam: pass both through one solution")

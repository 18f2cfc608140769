"""What every analysis shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from cubesep.cube.schema import common_frame, validate
from cubesep.errors import InputError
from cubesep.options import Options


class Analysis(Options, ABC):
    """An analysis and its options. It makes the product `<analysis>_<method>` from that method's `needs`."""

    analysis: ClassVar[str]
    version: ClassVar[int]  # raised whenever the same input would give a different result
    needs: ClassVar[tuple[str, ...]]  # kinds of product, in the order that `run` takes them

    @abstractmethod
    def run(self, *products: Any, mask: Any = None) -> xr.Dataset:
        """The lazy result. `mask` is one HEALPix map, or a mapping with one for T and one for P."""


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

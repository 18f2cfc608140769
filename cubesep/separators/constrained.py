"""The options that the internal linear combinations share: what they keep, what they null, and from which splits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr

from cubesep.cube.lazy import task, whole_block
from cubesep.cube.splits import half_difference, half_sum, pairs_of
from cubesep.errors import InputError
from cubesep.separators.base import Separator, cleaned_noise, with_mask
from cubesep.separators.confidence import Confidence, confidence_masks
from cubesep.separators.coverage import Coverage
from cubesep.separators.laws import Constraints, Law, law_variables
from cubesep.separators.solution import Cubes, Solution, channel_harmonics, full_maps
from cubesep.sphere.bins import Band


class Constrained(Separator):
    """A method whose weights can null emission laws."""

    deproject: Constraints = ()

    @property
    def kept_law(self) -> Law | None:
        return Law(law="cmb")

    def laws(self, cubes: Cubes, bands: Sequence[Band], used: np.ndarray, band_dim: str = "band") -> xr.Dataset:
        laws = law_variables(self.kept_law, self.deproject, cubes, bands, used, band_dim)
        return laws.assign_attrs({"target": kept.law, "unit": kept.unit} if (kept := self.kept_law) else {})


class Targeted(Constrained):
    """An ILC, which can keep any one law."""

    component: Law = Law(law="cmb")
    cross_splits: Literal["hm", "hr", "yr"] | None = None
    confidence: Confidence = Confidence()

    @property
    def kept_law(self) -> Law:
        return self.component

    @property
    def is_polarized(self) -> bool:
        return self.polarization and self.component.is_polarized

    def fitted_harmonics(self, channel_lmax: xr.DataArray, cubes: Cubes) -> tuple[list[list[Any]], list[np.ndarray]]:
        """Delayed harmonics for the covariances: of the full mission, or of a half-sum and a half-difference."""
        sets = [full_maps(cubes)]
        if pair := self.cross_splits:
            if lacking := [name for name, cube in cubes.items() if pair not in pairs_of(cube)]:
                raise InputError(f"cross_splits needs {pair}1 and {pair}2, which channel {lacking[0]} lacks: give them")
            sets = [{name: half(cube, pair) for name, cube in cubes.items()} for half in (half_sum, half_difference)]
        read = [channel_harmonics(channel_lmax, maps, cubes) for maps in sets]
        return [list(map(whole_block, alms)) for alms, _ in read], read[0][1]

    def finished(self, dataset: xr.Dataset, cubes: Cubes, coverage: Coverage, cleaned: Any = None) -> Solution:
        """The solution with its masks. Another target's peaks are its signal, so they mask nothing."""
        unmasked, masks = self.solution_type(dataset), None
        cleaned = unmasked.clean(full_maps(cubes), cubes) if cleaned is None else cleaned
        if self.component.law == "cmb":
            noise, inside = cleaned_noise(unmasked, cubes), [coverage.inside(g) for g in range(coverage.groups)]
            output = (dataset.attrs["fwhm_arcmin"], dataset.attrs["nside"])
            masks = task(confidence_masks, whole_block(cleaned), noise, self.confidence, *output, inside)
        return self.solution_type(with_mask(dataset, masks, coverage), cleaned)

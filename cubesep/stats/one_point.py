"""One-point statistics of a cleaned sky against its ensembles (Section 7.1, Tables 3 and 10)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import map_rows, shared_value, task, whole_block
from cubesep.cube.masks import analysis_masks
from cubesep.cube.passes import ensemble_sum, gathered
from cubesep.cube.resolution import downgrade_of
from cubesep.cube.schema import labels, mask_fields
from cubesep.errors import InputError
from cubesep.options import Listed, Nside
from cubesep.stats.base import Analysis, component_maps, paired_maps
from cubesep.stats.gaps import Gaps
from cubesep.stats.moments import STATISTICS, Ladder, expected_squares, map_statistics, member_statistics
from cubesep.stats.probability import lower_tail


class OnePoint(Analysis):
    """Variance, skewness and kurtosis of normalized T and P, with their lower-tail probabilities.

    `nsides` are the resolutions; by default the map's own and two lower ones.
    """

    analysis: ClassVar[str] = "one_point"
    version: ClassVar[int] = 2
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")
    wants: ClassVar[tuple[str, ...]] = ("components",)

    nsides: Annotated[tuple[Nside, ...], Listed] | None = None

    def run(  # type: ignore[override]
        self,
        cmb: xr.Dataset,
        mc_cmb: xr.Dataset,
        mc_noise: xr.Dataset | None = None,
        *,
        mask: Any = None,
        components: Mapping[str, xr.Dataset] | None = None,
    ) -> xr.Dataset:
        """`components` are those of a simulated sky, after cleaning: "cmb", "noise" and any foregrounds (Fig. 16)."""
        data, signal, noise = paired_maps(self.analysis, cmb, mc_cmb, mc_noise)
        numbers, stokes = mc_cmb["realization"].values, len(data)
        fields, ladder = mask_fields(stokes), self._ladder(cmb)
        shared, kept = shared_value(ladder), analysis_masks(cmb, mask, stokes)
        masks, gaps = task(Ladder.masks, shared, kept), Gaps(kept, cmb)
        signal, noise = gaps.zeroed(signal), gaps.zeroed(noise)

        cells = (len(fields), ladder.rungs[-1].stop)
        squares = map_rows(_batch_squares, cells, np.float32, signal, noise, shared)
        summed = ensemble_sum(squares)
        shape = (len(fields), len(ladder.nsides), len(STATISTICS))
        members = map_rows(_batch_statistics, shape, float, signal, noise, shared, masks, summed, count=numbers.size)
        first = [whole_block(array[0]) for array in (signal, noise)]

        def statistics(sky: da.Array) -> da.Array:
            found = task(_data_statistics, shared, whole_block(gaps.zeroed(sky)), *first, masks, summed, numbers.size)
            return da.from_delayed(found, shape, float)

        value = statistics(data)
        members = gathered(members)
        dims = ("mask_field", "nside", "statistic")
        variables: dict[str, Any] = {
            "value": (dims, value),
            "lower_tail": (dims, lower_tail(value, members)),
            "excess_variance": (dims[:2], value[..., 0] / members[..., 0].mean(axis=0) - 1),
            "ensemble": (("realization", *dims), members),
            "f_sky": (dims[:2], da.from_delayed(task(_sky_fractions, shared, masks), shape[:2], float)),
        }
        coords: dict[str, Any] = {
            "mask_field": labels(fields),
            "nside": list(ladder.nsides),
            "statistic": labels(STATISTICS),
        }
        if components:
            if not self.takes_components(components):
                raise InputError("one_point by component needs the components cmb and noise, beside the foregrounds")
            skies = _with_each_foreground(cmb, components, stokes)
            values = da.stack([statistics(sky) for sky in skies.values()])
            variables["component_value"] = (("component", *dims), values)
            variables["component_lower_tail"] = (("component", *dims), lower_tail(values, members[:, None]))
            coords["component"] = labels(skies)
        fwhms = [step.fwhm_arcmin for step in ladder.steps]
        return xr.Dataset(variables, {**coords, "realization": numbers, "fwhm_arcmin": ("nside", fwhms)})

    def takes_components(self, names: Collection[str]) -> bool:
        return {"cmb", "noise"} <= set(names)

    def _ladder(self, cmb: xr.Dataset) -> Ladder:
        native = cmb.attrs["nside"]
        step = 4 if native >= 256 else 2
        nsides = sorted(set(self.nsides or [max(native // step**k, min(native, 4)) for k in range(3)]), reverse=True)
        if nsides[0] > native:
            raise InputError(f"one_point's nsides go up to {nsides[0]}, but the map has Nside {native}: lower them")
        return Ladder([downgrade_of(cmb, nside) for nside in nsides])


def _with_each_foreground(cmb: xr.Dataset, components: Mapping[str, xr.Dataset], stokes: int) -> dict[str, da.Array]:
    """CMB and noise with "none" of the foregrounds, with each in turn, and with "all"."""
    maps = {name: component_maps(cmb, name, cube, stokes) for name, cube in components.items()}
    clean = maps.pop("cmb") + maps.pop("noise")
    return {"none": clean, **{name: clean + one for name, one in maps.items()}, "all": sum(maps.values(), clean)}


def _batch_squares(cmb: np.ndarray, noise: np.ndarray, ladder: Ladder) -> np.ndarray:
    return np.array([expected_squares(ladder, *pair) for pair in zip(cmb, noise, strict=True)])


def _batch_statistics(
    cmb: np.ndarray, noise: np.ndarray, ladder: Ladder, masks: np.ndarray, summed: np.ndarray, *, count: int
) -> np.ndarray:
    return np.array([member_statistics(ladder, *pair, masks, summed, count) for pair in zip(cmb, noise, strict=True)])


def _data_statistics(
    ladder: Ladder,
    data: np.ndarray,
    cmb: np.ndarray,
    noise: np.ndarray,
    masks: np.ndarray,
    summed: np.ndarray,
    count: int,
) -> np.ndarray:
    # The data too are normalized by one realization fewer than the ensemble has, so that all are treated alike.
    expected = (summed - expected_squares(ladder, cmb, noise)) / (count - 1)
    return map_statistics(ladder, ladder.maps(data), masks, expected)


def _sky_fractions(ladder: Ladder, masks: np.ndarray) -> np.ndarray:
    return np.stack([masks[:, rung].mean(axis=1) for rung in ladder.rungs], axis=1)

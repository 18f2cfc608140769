"""One-point statistics of a cleaned sky against its ensembles (Section 7.1, Tables 3 and 10)."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, shared_value, task, whole_block
from cubesep.cube.passes import self_contained
from cubesep.cube.schema import labels, mask_fields, split_maps
from cubesep.errors import InputError
from cubesep.options import Listed, Nside
from cubesep.stats.base import Analysis, analysis_masks, check_alike, check_paired, check_size
from cubesep.stats.moments import STATISTICS, Ladder, expected_squares, map_statistics, member_statistics

_FWHM_TIMES_NSIDE = 10240  # the standard resolutions: 10′ at Nside 1024


class OnePoint(Analysis):
    """Variance, skewness and kurtosis of normalized T and P, with their lower-tail probabilities.

    `nsides` are the resolutions; by default the map's own and two lower ones.
    """

    analysis: ClassVar[str] = "one_point"
    version: ClassVar[int] = 1
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")

    nsides: Annotated[tuple[Nside, ...], Listed] | None = None

    def run(self, cmb: xr.Dataset, mc_cmb: xr.Dataset, mc_noise: xr.Dataset, *, mask: Any = None) -> xr.Dataset:  # type: ignore[override]
        check_alike(cmb, mc_cmb=mc_cmb, mc_noise=mc_noise)
        numbers = mc_cmb["realization"].values
        check_paired(numbers, mc_noise["realization"].values)
        check_size(self.analysis, mc_cmb)
        if not np.array_equal(numbers, mc_noise["realization"].values):
            mc_noise = mc_noise.sel(realization=numbers)
        stokes = min(cube.sizes["stokes"] for cube in (cmb, mc_cmb, mc_noise))
        data, signal, noise = (as_lazy(split_maps(cube).isel(stokes=slice(stokes))) for cube in (cmb, mc_cmb, mc_noise))
        fields, ladder = mask_fields(stokes), self._ladder(cmb)
        shared = shared_value(ladder)
        masks = task(Ladder.masks, shared, analysis_masks(cmb, mask, stokes))

        cells = (len(fields), ladder.rungs[-1].stop)
        squares = map_rows(_batch_squares, cells, np.float32, signal, noise, shared)
        summed = whole_block(self_contained(squares).sum(axis=0, split_every=4))
        shape = (len(fields), len(ladder.nsides), len(STATISTICS))
        members = map_rows(_batch_statistics, shape, float, signal, noise, shared, masks, summed, count=numbers.size)
        first = (whole_block(array[0]) for array in (signal, noise))
        value = da.from_delayed(
            task(_data_statistics, shared, whole_block(data), *first, masks, summed, numbers.size), shape, float
        )

        members = self_contained(members).rechunk(-1)
        dims = ("mask_field", "nside", "statistic")
        variables = {
            "value": (dims, value),
            "lower_tail": (dims, ((members < value).mean(axis=0) + (members <= value).mean(axis=0)) / 2),
            "excess_variance": (dims[:2], value[..., 0] / members[..., 0].mean(axis=0) - 1),
            "ensemble": (("realization", *dims), members),
            "f_sky": (dims[:2], da.from_delayed(task(_sky_fractions, shared, masks), shape[:2], float)),
        }
        coords = {"mask_field": labels(fields), "nside": list(ladder.nsides), "statistic": labels(STATISTICS)}
        return xr.Dataset(
            variables, {**coords, "realization": numbers, "fwhm_arcmin": ("nside", list(ladder.fwhms_arcmin))}
        )

    def _ladder(self, cmb: xr.Dataset) -> Ladder:
        native, fwhm = cmb.attrs["nside"], cmb.attrs.get("fwhm_arcmin", 0.0)
        step = 4 if native >= 256 else 2
        nsides = sorted(set(self.nsides or [max(native // step**k, min(native, 4)) for k in range(3)]), reverse=True)
        if nsides[0] > native:
            raise InputError(f"one_point's nsides go up to {nsides[0]}, but the map has Nside {native}: lower them")
        fwhms = [fwhm if nside == native else max(fwhm, _FWHM_TIMES_NSIDE / nside) for nside in nsides]
        return Ladder(native, cmb["transfer"].values, nsides, [float(width) for width in fwhms])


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

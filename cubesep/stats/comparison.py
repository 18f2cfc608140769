"""Several CMB maps side by side: Table 1, and the difference maps of Figs. 3 to 5 and 9 to 12."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import as_lazy, lazy_variables, task, whole_block
from cubesep.cube.masks import own_masks
from cubesep.cube.resolution import alike, downgrade_of, fwhm_of
from cubesep.cube.schema import STOKES, labels, mask_fields, on_healpix, split_maps
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.errors import InputError
from cubesep.options import Listed, Nside
from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.masks import check_enough_sky, without_dipole
from cubesep.stats.base import JointAnalysis
from cubesep.stats.common_mask import union_mask
from cubesep.stats.gaps import Gaps

_TABLE_NSIDES, _DIFFERENCE_NSIDE = (1024, 64), 128
_TRUTH = "input"


class Comparison(JointAnalysis):
    """Sky fractions and standard deviations at the resolutions `nsides`, and every pair's difference.

    The differences are at `nside` and `fwhm_arcmin`: by default 128 and 80′, or those of the coarsest map.
    """

    analysis: ClassVar[str] = "comparison"
    version: ClassVar[int] = 1
    wants: ClassVar[tuple[str, ...]] = ("truth",)

    nsides: Annotated[tuple[Nside, ...], Listed] | None = None
    nside: Nside | None = None
    fwhm_arcmin: float | None = Field(None, ge=0)

    def run(self, cmbs: Mapping[str, xr.Dataset], *, mask: Any = None, truth: xr.Dataset | None = None) -> xr.Dataset:  # type: ignore[override]
        """The common mask is the union of the maps' own, times `mask`. `truth` is a simulation's input CMB."""
        cubes = alike(self.checked(cmbs), who=self.analysis)
        first, stokes = next(iter(cubes.values())), max(cube.sizes["stokes"] for cube in cubes.values())
        native, fields = first.attrs["nside"], mask_fields(stokes)
        common = union_mask(cubes.values(), mask, stokes)

        lowest = min(_TABLE_NSIDES[1], max(native // 2, 2))
        nsides = sorted(set(self.nsides or (min(_TABLE_NSIDES[0], native), lowest)), reverse=True)
        rows = []
        for cube in cubes.values():
            steps = [downgrade_of(cube, nside, who=self.analysis) for nside in nsides]
            pair = min(pairs_of(cube), key=lambda name: name != "hm", default=None)
            maps = [split_maps(cube), *([half_difference(cube, pair)] if pair else [])]
            own = own_masks(cube, cube.sizes["stokes"])
            rows.append(task(_table_row, [whole_block(as_lazy(one)) for one in maps], own, common, steps, stokes))

        if truth is not None and _TRUTH in cmbs:
            raise InputError(f"comparison: the label '{_TRUTH}' is kept for a simulation's input CMB; choose another")
        compared = {**cmbs, **({} if truth is None else {_TRUTH: truth})}
        gaps = Gaps(common, *cmbs.values())
        full = {
            label: gaps.zeroed_cube(cube.drop_vars("mask", errors="ignore").assign(maps=split_maps(cube)))
            for label, cube in compared.items()
        }
        nside = self.nside or min(_DIFFERENCE_NSIDE, *(cube.attrs["nside"] for cube in full.values()))
        low = alike(full, nside, self.fwhm_arcmin, self.analysis)
        fwhm, pairs = fwhm_of(next(iter(low.values()))), list(itertools.combinations(low, 2))
        lows = [whole_block(as_lazy(cube["maps"])[:stokes]) for cube in low.values()]
        kept = task(Downgrade.masks, downgrade_of(first, nside, fwhm, who=self.analysis), common)

        coords: dict[str, Any] = {
            "label": labels(cubes),
            "region": labels(["confidence", "common"]),
            "table_nside": nsides,
            "stokes": labels(STOKES[:stokes]),
            "mask_field": labels(fields),
            **({"pair": labels(f"{a} - {b}" for a, b in pairs)} if pairs else {}),
        }
        sizes = {"cell": 12 * nside**2} | {name: len(values) for name, values in coords.items()}
        variables = lazy_variables(task(_table, rows), sizes, **_TABLE)
        variables |= lazy_variables(task(_differences, lows, kept), sizes, **(_DIFFERENCES if pairs else _MASK))
        result = xr.Dataset(
            variables, {**coords, "table_fwhm_arcmin": ("table_nside", [one.fwhm_arcmin for one in steps])}
        )
        return on_healpix(result.assign_attrs(fwhm_arcmin=fwhm), first.attrs["frame"])

    def summary(self, result: xr.Dataset) -> str:
        if "pair" not in result.dims:
            return ""
        rms = result["difference_rms"].sel(stokes="I")
        listed = ", ".join(f"{one['pair'].item()} {one.item():.3g}" for one in rms)
        return f"the temperature maps differ at {result.attrs['fwhm_arcmin']:g}′ by {listed} µK rms."


_TABLE = {
    "f_sky": ("label region mask_field", float),
    "std": ("label region table_nside stokes", float),
    "half_difference_std": ("label region table_nside stokes", float),
}
_MASK = {"mask": ("mask_field cell", bool)}
_DIFFERENCES = {"difference": ("pair stokes cell", np.float32), "difference_rms": ("pair stokes", float), **_MASK}


def _table_row(
    skies: Sequence[np.ndarray], own: np.ndarray, common: np.ndarray, steps: Sequence[Downgrade], stokes: int
) -> tuple[np.ndarray, ...]:
    """One method's part of each of `_TABLE`, with NaN for what it lacks."""
    f_sky, std = np.full((2, len(common)), np.nan), np.full((2, 2, len(steps), stokes), np.nan)
    f_sky[0, : len(own)], f_sky[1] = own.mean(axis=1), common.mean(axis=1)
    for rung, step in enumerate(steps):
        masks = [check_enough_sky(step.masks(one)) for one in (own, common)]
        for sky, maps in enumerate(map(step.maps, skies)):
            for region, row in np.ndindex(2, len(maps)):
                std[sky, region, rung, row] = maps[row, masks[region][min(row, 1)]].std(dtype=float, ddof=1)
    return f_sky, *std


def _table(rows: Sequence[tuple[np.ndarray, ...]]) -> dict[str, Any]:
    return dict(zip(_TABLE, zip(*rows, strict=True), strict=True))


def _differences(maps: Sequence[np.ndarray], masks: np.ndarray) -> dict[str, np.ndarray]:
    """T loses the monopole and dipole that fit best inside the mask, as no method measures them."""
    stokes, cells = max(map(len, maps)), masks.shape[1]
    pairs = list(itertools.combinations(maps, 2))
    differences = np.full((len(pairs), stokes, cells), np.nan, np.float32)
    kept = check_enough_sky(masks)[[0, -1, -1][:stokes]]
    for difference, (first, second) in zip(differences, pairs, strict=True):
        shared = min(len(first), len(second))
        difference[:shared] = first[:shared] - second[:shared]
        difference[0] = without_dipole(difference[0], masks[0])
    rms = np.sqrt(np.square(differences, dtype=float).mean(axis=-1, where=kept))
    return {"difference": differences, "difference_rms": rms, "mask": masks}

"""N-point functions of a cleaned sky against its ensembles (Figs. 18, 32 and 33; Tables 4 and 11)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_variables, map_rows, shared_value, task
from cubesep.cube.masks import analysis_masks, given_masks
from cubesep.cube.passes import self_contained
from cubesep.cube.resolution import downgrade_of
from cubesep.cube.schema import labels
from cubesep.errors import InputError
from cubesep.options import Listed, Nside
from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.masks import check_enough_sky
from cubesep.sphere.resample import pixel_means
from cubesep.stats.base import Analysis, paired_maps
from cubesep.stats.gaps import Gaps
from cubesep.stats.missing import check_observed
from cubesep.stats.n_point.functions import EXTRA_MAPS, counting_maps, partial_sums, product_averages, weighted
from cubesep.stats.n_point.lanes import LANES
from cubesep.stats.n_point.sums import SUMS
from cubesep.stats.probability import chi_squared

Shape = Literal["two_point", "collapsed", "equilateral", "rhombic"]
_PAPERS_NSIDE, _PAPERS_BINS = 64, 60
_LARGEST_NSIDE = 128
_MAPS_PER_SEARCH = 17 * LANES  # the search for polygons costs as much as the sums of ten maps
_MOST_TRIANGLES_PER_APEX = 3e7  # 1 GB if none are bundled
_QUANTILES = (0.025, 0.16, 0.84, 0.975)


class NPoint(Analysis):
    """Two-point, pseudo-collapsed and equilateral three-point, and connected rhombic four-point functions.

    The maps go to `nside` (at most 64 by default), and `bins` (60 at Nside 64) divide 0° to 180°. `exact` turns Q and U
    for every triangle on its own, as is always done up to Nside 32.
    """

    analysis: ClassVar[str] = "n_point"
    version: ClassVar[int] = 1
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")
    wants: ClassVar[tuple[str, ...]] = ("weights",)

    nside: Nside | None = Field(None, le=_LARGEST_NSIDE)
    fwhm_arcmin: float | None = Field(None, ge=0)
    bins: int | None = Field(None, ge=4)
    shapes: Annotated[tuple[Shape, ...], Listed] = Field(Shape.__args__, min_length=1)  # type: ignore[attr-defined]
    remove_dipole: bool = True
    exact: bool = False

    def run(  # type: ignore[override]
        self,
        cmb: xr.Dataset,
        mc_cmb: xr.Dataset,
        mc_noise: xr.Dataset | None = None,
        *,
        mask: Any = None,
        weights: Any = None,
    ) -> xr.Dataset:
        """`weights` are the w of Eq. 5, from 0 to 1, given like `mask` and multiplied by it."""
        data, signal, noise = paired_maps(self.analysis, cmb, mc_cmb, mc_noise)
        stokes, count = data.shape[0], signal.shape[0]
        nside = self.nside or min(cmb.attrs["nside"], _PAPERS_NSIDE)
        step = downgrade_of(cmb, nside, self.fwhm_arcmin, who=self.analysis)
        pairs_only = set(self.shapes) == {"two_point"}
        bins = self.bins or max(4, _PAPERS_BINS * nside // _PAPERS_NSIDE)
        if count < bins + 3:
            raise InputError(
                f"n_point needs {bins + 3} or more realizations for the covariance of {bins} bins, but has {count}: "
                "add realizations, or lower its nside or bins"
            )
        if not pairs_only and npix_of(nside) ** 2 * 1.5 / bins**2 > _MOST_TRIANGLES_PER_APEX:
            raise InputError(f"n_point: {bins} bins at Nside {nside} hold too many triangles; add bins or lower nside")

        shared, given = shared_value(step), given_masks(weights, stokes, "weights")
        kept = analysis_masks(cmb, mask, stokes)
        weights = task(_pixel_weights, shared, kept, given)
        skies = [
            map_rows(_prepared, (stokes, npix_of(nside)), np.float32, maps, shared, weights, dipole=self.remove_dipole)
            for maps in map(Gaps(kept, cmb).zeroed, (data[None], signal + noise))
        ]
        parts, options = max(1, nside**2 // (1024 if pairs_only else 256)), (weights, bins, pairs_only, self.exact)
        sums = [
            task(sum, [task(partial_sums, batches, *options, part, parts) for part in range(parts)])
            for batches in _searches(task(counting_maps, weights, stokes), skies)
        ]

        wanted = [one for one in SUMS if one[0] in self.shapes and (stokes > 1 or set(one[1]) == {"T"})]
        rows = [SUMS.index(one) for one in wanted]
        coords = {
            "function": labels(map("_".join, wanted)),
            "theta": ("theta", (np.arange(bins) + 0.5) * 180 / bins, {"units": "degree"}),
            "quantile": list(_QUANTILES),
            "realization": mc_cmb["realization"].values,
        }
        result = xr.Dataset(coords=coords, attrs={"nside": nside, "fwhm_arcmin": step.fwhm_arcmin})
        return result.assign(lazy_variables(task(_tested, sums, rows), result.sizes, **_VARIABLES))

    def summary(self, result: xr.Dataset) -> str:
        lowest = result["pte"][int(result["pte"].argmin("function"))]
        name, count = lowest["function"].item(), result.sizes["function"]
        return f"the lowest of {count} probabilities to exceed is {lowest.item():.1%}, for {name}."


_VARIABLES = {
    "value": ("function theta", float),
    "difference": ("function theta", float),
    "band": ("quantile function theta", float),
    "chi2": ("function", float),
    "degrees_of_freedom": ("function", int),
    "pte": ("function", float),
    "ensemble": ("realization function theta", float),
}


def _searches(counting: Any, skies: Sequence[da.Array]) -> list[list[Any]]:
    """The delayed batches of maps, in order, in groups that each share a search for polygons."""
    searches, held = [[counting]], EXTRA_MAPS
    for maps in skies:
        batches = self_contained(maps).to_delayed(optimize_graph=False).ravel()
        for batch, size in zip(batches, maps.chunks[0], strict=True):
            if held + size > _MAPS_PER_SEARCH:
                searches, held = [*searches, []], 0
            searches[-1].append(batch)
            held += size
    return searches


def _pixel_weights(step: Downgrade, masks: np.ndarray, given: Sequence[np.ndarray | None]) -> np.ndarray:
    pairs = zip(step.masks(masks), given, strict=True)
    weights = np.array([kept * (1 if own is None else pixel_means(own, step.nside)) for kept, own in pairs], np.float32)
    return check_enough_sky(weights) / weights.max(axis=1, keepdims=True)


def _prepared(maps: np.ndarray, step: Downgrade, weights: np.ndarray, *, dipole: bool) -> np.ndarray:
    prepared = weighted(step.maps(maps), weights, dipole)
    check_observed(prepared)
    return prepared


def _tested(sums: Sequence[np.ndarray], rows: Sequence[int]) -> dict[str, np.ndarray]:
    functions = product_averages(sums, rows)
    mean, tests, bands = functions[1:].mean(axis=0), [], []
    for row, values, middle in zip(rows, functions.swapaxes(0, 1), mean, strict=True):
        bands.append(np.quantile(values[1:] - middle, _QUANTILES, axis=0))
        values = values[:, np.isfinite(values[0])]
        if not (values[1:].std(axis=0) > 1e-5 * np.abs(values[1:]).mean(axis=0)).any():
            raise InputError(
                f"n_point: {'_'.join(SUMS[row])} cannot be tested, as the mask leaves it no polygon or the ensemble "
                "has no scatter there; keep more of the sky, or check the ensemble"
            )
        chi2, freedom = chi_squared(values)
        tests.append((chi2[0], freedom, np.mean(chi2[1:] >= chi2[0])))
    return {
        "value": functions[0],
        "difference": functions[0] - mean,
        "band": np.stack(bands, axis=1),
        "ensemble": functions[1:],
        **dict(zip(("chi2", "degrees_of_freedom", "pte"), np.array(tests).T, strict=True)),
    }

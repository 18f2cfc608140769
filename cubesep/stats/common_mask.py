"""One mask for several methods (Sections 4.1 and 4.2)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import xarray as xr
from pydantic import Field
from scipy.special import chdtri

from cubesep.cube.lazy import as_lazy, lazy_variables, task, whole_block
from cubesep.cube.masks import given_masks, kept_by_both, own_masks
from cubesep.cube.resolution import alike, fwhm_of
from cubesep.cube.schema import ROWS, channels_of, labels, mask_fields, on_healpix, split_maps
from cubesep.errors import unknown_name
from cubesep.options import Listed
from cubesep.sphere.detection import find_sources, hole_radii
from cubesep.sphere.footprint import Extender, own_footprints
from cubesep.sphere.healpix import analyse, nside_of, pixel_arcmin
from cubesep.sphere.masks import apodized, check_enough_sky, union_of
from cubesep.sphere.points import outside_discs
from cubesep.sphere.windows import last_above
from cubesep.stats.base import JointAnalysis
from cubesep.stats.missing import check_observed

Variant = Literal["union", "scatter", "sources", "both"]
_VARIANTS = Variant.__args__  # type: ignore[attr-defined]
_CHANCE_PER_PIXEL = 1e-5
_FAINTEST_BEAM = 0.01


class CommonMask(JointAnalysis):
    """The union of the methods' confidence masks, and its extensions. `variant` picks the one that becomes `mask`.

    "scatter" also masks where the maps' standard deviation passes `t_scatter` or `p_scatter`, in µK; by default, where
    it is beyond chance. "sources" also masks, in P, the sky's polarized point sources above `source_sigmas`.
    """

    analysis: ClassVar[str] = "common_mask"
    version: ClassVar[int] = 2
    wants: ClassVar[tuple[str, ...]] = ("sky",)

    methods: Annotated[tuple[str, ...], Listed] | None = None
    variant: Variant = "sources"
    t_scatter: float | None = Field(None, gt=0)
    p_scatter: float | None = Field(None, gt=0)
    source_sigmas: float = Field(5, ge=3)
    apodization_arcmin: float | None = Field(None, ge=0)

    def run(self, cmbs: Mapping[str, xr.Dataset], *, mask: Any = None, sky: xr.DataTree | None = None) -> xr.Dataset:  # type: ignore[override]
        """`methods` are those whose masks make the union; all the maps count in the scatter."""
        for label in self.methods or ():
            if label not in cmbs:
                raise unknown_name("method of common_mask", label, cmbs)
        cubes = alike(self.checked(cmbs), who=self.analysis)
        first, stokes = next(iter(cubes.values())), max(cube.sizes["stokes"] for cube in cubes.values())
        union = union_mask([cubes[label] for label in self.methods or cubes], mask, stokes)
        maps = [whole_block(as_lazy(split_maps(cube))) for cube in cubes.values()]
        quiet = task(_low_scatter, maps, union, (self.t_scatter, self.p_scatter))
        channels = channels_of(sky) if sky and stokes > 1 else {}
        holes = [self._holes(name, cube, first) for name, cube in channels.items() if cube.sizes["stokes"] > 1]
        width = self.apodization_arcmin
        width = max(60.0, 2 * fwhm_of(first), 4 * pixel_arcmin(first.attrs["nside"])) if width is None else width
        found = task(_variants, union, quiet, holes, self.variant, width)

        coords = {"variant": labels(_VARIANTS), "mask_field": labels(mask_fields(stokes))}
        sizes = {"cell": first.sizes["cell"]} | {name: values.size for name, values in coords.items()}
        attrs = {"fwhm_arcmin": fwhm_of(first), "variant": self.variant, "apodization_arcmin": width}
        return on_healpix(xr.Dataset(lazy_variables(found, sizes, **_VARIABLES), coords, attrs), first.attrs["frame"])

    def _holes(self, name: str, channel: xr.Dataset, cmb: xr.Dataset) -> Any:
        transfer = channel["transfer"].values[1]
        lmax = min(2 * channel.attrs["nside"], last_above(transfer, _FAINTEST_BEAM))
        maps = whole_block(as_lazy(split_maps(channel)))
        return task(_source_discs, maps, transfer[: lmax + 1], cmb["transfer"].values[0], self.source_sigmas)

    def summary(self, result: xr.Dataset) -> str:
        kept = result["f_sky"].sel(variant=self.variant)
        return f"it keeps {' and '.join(f'{one.item():.1%} of the sky in {one.mask_field.item()}' for one in kept)}."


_VARIABLES = {
    "mask": ("mask_field cell", bool),
    "apodized": ("mask_field cell", np.float32),
    "masks": ("variant mask_field cell", bool),
    "f_sky": ("variant mask_field", float),
    "scatter_threshold": ("mask_field", float),
}


def union_mask(cubes: Iterable[xr.Dataset], mask: Any, stokes: int) -> Any:
    """The delayed masks (mask_field, cell) of the sky that all of the maps and the user keep."""
    own = [own_masks(cube, cube.sizes["stokes"]) for cube in cubes]
    return task(kept_by_both, task(union_of, own, len(mask_fields(stokes))), given_masks(mask, stokes))


def _low_scatter(
    maps: Sequence[np.ndarray], union: np.ndarray, given: Sequence[float | None]
) -> tuple[np.ndarray, np.ndarray]:
    """Where the maps' standard deviation, in T and averaged over Q and U, is within its threshold; and those."""
    quiet, thresholds = np.ones_like(union), np.full(len(union), np.nan)
    for field, (rows, kept) in enumerate(zip(ROWS, union, strict=False)):
        group = [one[rows] for one in maps if one[rows].size]
        if len(group) > 1:
            # Methods differ in their zero levels, which say nothing of any one pixel.
            levelled = [one if field else one - np.float32(one[0, kept].mean(dtype=float)) for one in group]
            scatter = np.std(levelled, axis=0, ddof=1).mean(axis=0)
            rare, median = chdtri((len(group) - 1) * len(group[0]), [_CHANCE_PER_PIXEL, 0.5])
            usual = np.median(scatter[kept]) * np.sqrt(rare / median)
            thresholds[field] = given[field] or usual
            quiet[field] = scatter <= thresholds[field]
    return quiet, thresholds


def _source_discs(
    maps: np.ndarray, transfer: np.ndarray, output: np.ndarray, sigmas: float
) -> tuple[np.ndarray, np.ndarray]:
    """A source's residual is as wide as the channel's beam, or as the output's if that is wider."""
    footprint = own_footprints(maps)[1]
    alm = analyse(maps[1:] if footprint is None else Extender(footprint).extended(maps[1:]), transfer.size - 1)
    check_observed(alm[:, 2])
    found = find_sources(alm, transfer, sigmas, footprint)
    radii = np.maximum(hole_radii(found.significance, transfer), hole_radii(found.significance, output))
    return found.angles, radii


def _variants(
    union: np.ndarray, scatter: tuple[np.ndarray, np.ndarray], holes: Sequence[Any], variant: str, width: float
) -> dict[str, np.ndarray]:
    (quiet, thresholds), sources = scatter, union.copy()
    for angles, radii in holes:
        sources[1] &= outside_discs(angles, radii, nside_of(union.shape[1]))
    masks = np.array([union, union & quiet, sources, sources & quiet])
    mask = check_enough_sky(masks[_VARIANTS.index(variant)])
    tapered = np.array([apodized(one, width) for one in mask])
    return {
        "mask": mask,
        "apodized": tapered,
        "masks": masks,
        "f_sky": masks.mean(axis=-1),
        "scatter_threshold": thresholds,
    }

"""SEVEM's options, and the graph that fits it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field
from scipy.sparse.csgraph import connected_components

from cubesep.cube.lazy import harmonics, lazy_mask, task, whole_block
from cubesep.cube.schema import FIELDS, MASK_FIELDS, ROWS, STOKES, labels, mask_fields, split_maps
from cubesep.errors import InputError
from cubesep.separators.base import (
    Separator,
    array_option,
    check_known,
    cleaned_noise,
    with_mask,
)
from cubesep.separators.covariances import FAINTEST_MASKED_BEAM
from cubesep.separators.coverage import Coverage
from cubesep.separators.distinct import if_distinct
from cubesep.separators.resolution import Resolution, channel_reach
from cubesep.separators.sevem import fitting, sources
from cubesep.separators.sevem.masks import SEVEMConfidence, brightest_residuals
from cubesep.separators.sevem.solution import SEVEMSolution, stray_dipole
from cubesep.separators.sevem.templates import FieldOptions, Scheme, choose_scheme
from cubesep.separators.solution import Cubes, Solution, full_maps, with_offset
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.windows import last_above

_FAINTEST_FOR_SOURCES = 1e-3
_RINGING_SHARE = 0.01
_LONGEST_CATALOG = 100_000
_DEFAULTS = (FieldOptions(masked_share=0.01, tilt=0.4), FieldOptions(masked_share=0.03, tilt=0))


class SEVEM(Separator):
    """The internal template fitting of Appendix C, for T, Q and U. See docs/sevem.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=15, polarization=False).sky("planck2015")
    >>> SEVEM().fit(sky)["template"].values.tolist()
    ['030-044', '044-070', '545-353', '857']
    """

    method: ClassVar[str] = "sevem"
    version: ClassVar[int] = 3
    solution_type: ClassVar[type[Solution]] = SEVEMSolution
    files: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("fit_mask", "footprint", "co_mask", "source_masks"), "mask"),
        "source_catalogs": "catalog",
    }
    by_channel: ClassVar[tuple[str, ...]] = ("source_masks", "source_catalogs")
    borrows: ClassVar[Mapping[str, str]] = {"co_map": "co"}

    t: FieldOptions = FieldOptions()
    p: FieldOptions = FieldOptions()
    source_threshold: float = Field(5.0, ge=4)
    source_masks: Any = array_option()
    source_catalogs: Any = array_option()
    co_mask: Any = array_option()
    co_map: Any = array_option()
    filter_filled_share: float = Field(0.05, ge=0, le=0.5)
    confidence: SEVEMConfidence = SEVEMConfidence()

    def build(self, cubes: Cubes, resolution: Resolution, fields: int, coverage: Coverage) -> Solution:
        options = [own.over(default) for own, default in zip((self.t, self.p), _DEFAULTS, strict=True)]
        schemes = [
            choose_scheme(
                {name: cube.attrs["freq_ghz"] for name, cube in cubes.items() if cube.sizes["stokes"] > group},
                options[group],
                polarized=group > 0,
            )
            for group in range(len(mask_fields(fields)))
        ]
        given = {option: self._by_channel(option, cubes) for option in self.by_channel}
        dataset = self.described(_layout(cubes, schemes, resolution, fields), cubes, resolution)
        cubes = {name: cubes[name] for name in dataset["channel"].values}
        found = {
            (group, name): self._sources(
                cubes[name], group, given, len(schemes) > 1 and name in schemes[1].channels, coverage.inside(group)
            )
            for group, scheme in enumerate(schemes)
            for name in cubes
            if name in scheme.channels
        }
        dataset = dataset.assign(_kept_pixels(found, schemes, cubes))

        unfitted = SEVEMSolution(dataset)
        alms, deconvolution = unfitted.read(full_maps(cubes), cubes)
        whole = if_distinct(map(whole_block, alms), cubes, fields)
        groups = [
            fitting.Group(
                unfitted, group, scheme, options[group], whole, deconvolution, coverage, self.source_threshold
            )
            for group, scheme in enumerate(schemes)
        ]
        later = {key: holes for group in groups for key, holes in group.left.items()}
        dataset = dataset.assign(fitting.variables(groups, dataset)).assign(_catalog(found, later, dataset))
        others = [lazy_mask(self.co_mask, "co_mask"), self._co_from_map()]
        if resolution.high_pass and fields > 1:
            filled, ringing = (
                task(
                    brightest_residuals,
                    groups[1].combined,
                    self.filter_filled_share + more,
                    resolution.nside,
                    coverage.inside(1),
                )
                for more in (0, _RINGING_SHARE)
            )
            dataset["kept_for_filter"] = "cell", da.from_delayed(filled, (npix_of(resolution.nside),), bool)
            others.append(ringing)

        unmasked = SEVEMSolution(dataset)
        masks = [groups[0].temperature_mask(self.confidence)]
        if fields > 1:
            masks.append(groups[1].polarization_mask(self.confidence, cleaned_noise(unmasked, cubes), others))
        dataset = with_mask(dataset, task(np.stack, masks), coverage)
        cleaned = unmasked.combine(alms, deconvolution)
        offset = task(stray_dipole, whole_block(cleaned), whole_block(dataset["mask"].data), resolution.nside)
        fitted = da.from_delayed(task(operator.add, whole_block(cleaned), offset), cleaned.shape, np.complex64)
        return SEVEMSolution(with_offset(dataset, offset), fitted)

    def _by_channel(self, option: str, cubes: Cubes) -> dict[tuple[int, str], Any]:
        """One of the user's options: for all, or by T and P, or by channel, or by T and P and then by channel."""
        value = getattr(self, option)
        by_field = isinstance(value, Mapping) and set(value) <= set(MASK_FIELDS)
        given: dict[tuple[int, str], Any] = {}
        for group, field in enumerate(MASK_FIELDS):
            own = value.get(field) if by_field else value
            own = own if isinstance(own, Mapping) else dict.fromkeys(cubes, own)
            check_known(list(own), cubes)
            given |= {(group, name): one for name, one in own.items() if one is not None}
        return given

    def _sources(self, cube: xr.Dataset, group: int, given: Mapping[str, Any], polarized: bool, inside: Any) -> Any:
        """The delayed holes of one channel in T or P: the user's, or else those that the wavelet finds."""
        name, transfer = cube.attrs["channel"], cube["transfer"].values[group]
        mask, catalog = (given[option].get((group, name)) for option in ("source_masks", "source_catalogs"))
        holes = [] if mask is None else [task(sources.masked_by_user, lazy_mask(mask, f"source_masks of {name}"))]
        lmax = min(2 * cube.attrs["nside"], last_above(transfer, _FAINTEST_FOR_SOURCES))
        alm = whole_block(harmonics(split_maps(cube), lmax, 3 if polarized else 1, f"channel {name}"))
        if catalog is not None:
            source = f"source_catalogs of {name}"
            if isinstance(catalog, xr.DataArray) and catalog.chunks:
                catalog = task(sources.checked_catalog, whole_block(catalog.data), source)
            else:
                catalog = sources.checked_catalog(catalog, source)
            holes.append(task(sources.listed_by_user, catalog, alm, ROWS[group], transfer, inside))
        return holes or [task(sources.detected, alm, ROWS[group], transfer, self.source_threshold, inside)]

    def _co_from_map(self) -> Any:
        if self.co_map is None or self.co_mask is not None:
            return None
        intensity = da.asarray(self.co_map)
        return lazy_mask(intensity < self.confidence.co_threshold, "co_map")


def _layout(cubes: Cubes, schemes: Sequence[Scheme], resolution: Resolution, fields: int) -> xr.Dataset:
    """All that the maps' values have no part in."""
    names = [name for name in cubes if any(name in scheme.channels for scheme in schemes)]
    cleaned = [name for name in names if any(name in scheme.cleaned for scheme in schemes)]
    templates = {template.label: template for scheme in schemes for template in scheme.templates}
    reach = np.full((fields, len(names)), -1)
    at = np.zeros((len(schemes), len(cleaned), resolution.lmax + 1))
    serves = np.zeros((fields, len(cleaned), len(templates)), bool)
    for group, (scheme, rows) in enumerate(zip(schemes, ROWS, strict=False)):
        held = {name: cube for name, cube in cubes.items() if name in scheme.channels}
        limits = np.minimum(channel_reach(held, group, FAINTEST_MASKED_BEAM), resolution.lmax)
        limits = dict(zip(held, limits, strict=True))
        utmost = dict(zip(held, np.minimum(channel_reach(held, group), resolution.lmax), strict=True))
        sharpest = max(scheme.combined, key=lambda name: (utmost[name], limits[name]))
        if (last := utmost[sharpest]) < resolution.lmax:
            raise InputError(
                f"the maps that sevem combines ({', '.join(scheme.combined)}) end at ℓ = {last}: set lmax to that "
                "or less, widen fwhm_arcmin, or combine sharper channels"
            )
        limits[sharpest] = last
        reach[rows] = [limits.get(name, -1) for name in names]
        reach[0] = np.where((reach[0] < 0) & (reach[rows.start] >= 0), 2, reach[0])
        for name, row in zip(scheme.cleaned, scheme.serves(), strict=True):
            own = cubes[name]["transfer"].values[group, : limits[name] + 1]
            at[group, cleaned.index(name), : own.size] = np.minimum(own, resolution.unfiltered[group, : own.size])
            serves[rows, cleaned.index(name), [list(templates).index(t.label) for t in scheme.templates]] = row
    variables = {
        "channel_lmax": (("field", "channel"), reach),
        "template_sign": (("template", "channel"), Scheme([], [], list(templates.values())).signs(names)),
        "serves": (("stokes", "cleaned", "template"), serves),
        "is_cleaned": (("mask_field", "cleaned"), at.any(axis=-1)),
        "resolution": (("mask_field", "cleaned", "ell"), at),
    }
    coords = {"field": FIELDS[:fields], "stokes": STOKES[:fields], "channel": names, "cleaned": cleaned}
    return xr.Dataset(variables, {name: labels(values) for name, values in {**coords, "template": templates}.items()})


def _kept_pixels(found: Mapping[tuple[int, str], Any], schemes: Sequence[Scheme], cubes: Cubes) -> dict[str, Any]:
    """Each channel's mask of holes. A channel that only makes templates shares those of its partners."""
    names, variables = list(cubes), {}
    links = [connected_components(np.abs(signs.T @ signs))[1] for signs in (s.signs(names) for s in schemes)]
    for index, (name, cube) in enumerate(cubes.items()):
        nside, masks = cube.attrs["nside"], []
        for group, linked in enumerate(links):
            partners = [names[c] for c in np.flatnonzero(linked == linked[index])]
            partners = [name] if name in schemes[group].cleaned else partners
            masks.append(task(sources.kept_by_all, [one for n in partners for one in found.get((group, n), [])], nside))
        kept = da.from_delayed(task(np.stack, masks), (len(masks), npix_of(nside)), bool)
        variables[f"kept_{index}"] = (("mask_field", f"cell_{nside}"), kept)
    return variables


def _catalog(found: Mapping[Any, Any], later: Mapping[Any, Any], dataset: xr.Dataset) -> xr.Dataset:
    names = dataset["channel"].values.tolist()
    entries = [(one, (names.index(name), group, 0)) for (group, name), holes in found.items() for one in holes]
    entries += [(holes, (names.index(name), group, 1)) for (group, name), holes in later.items()]
    columns = [*sources.COLUMNS, "channel_index", "polarized", "after_cleaning"]
    length = min(
        _LONGEST_CATALOG, max(1000, *(size // 50 for dim, size in dataset.sizes.items() if "cell" in str(dim)))
    )
    table = task(sources.catalog, [one for one, _ in entries], tuple(origin for _, origin in entries), length)
    lazy = da.from_delayed(table, (length, len(columns)), float)
    return xr.Dataset({"sources": (("source", "column"), lazy)}, {"column": labels(columns)})

"""Commander's options, and the layout of its solution."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import BeforeValidator, Field

from cubesep.cube.lazy import task, whole_block
from cubesep.cube.schema import FIELDS, labels
from cubesep.errors import InputError
from cubesep.options import Listed, Named, Options
from cubesep.separators.base import Separator, check_known, with_mask
from cubesep.separators.commander.fitting import LadderFit
from cubesep.separators.commander.global_fit import Priors
from cubesep.separators.commander.ladder import Level, LevelOptions, ladder
from cubesep.separators.commander.levels import FIGURES, LevelGraph, stored
from cubesep.separators.commander.model import Tables, build_tables, parameter_names, to_physical, unfixed
from cubesep.separators.commander.sampling import Sampling
from cubesep.separators.commander.setting import GLOBALS
from cubesep.separators.commander.solution import CommanderSolution, joined
from cubesep.separators.components import BUILT_IN, CANDIDATES, Component, resolved
from cubesep.separators.coverage import Coverage
from cubesep.separators.distinct import if_distinct
from cubesep.separators.gains import reference_channel
from cubesep.separators.laws import bandpasses
from cubesep.separators.noise import channel_noise
from cubesep.separators.resolution import Resolution
from cubesep.separators.solution import (
    Cubes,
    Solution,
    calibrated,
    channel_harmonics,
    full_maps,
    with_offset,
)
from cubesep.sphere.alm import add_filtered
from cubesep.sphere.constrained import TOLERANCE
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.resample import wholly_inside

Names = Annotated[tuple[str, ...], Listed]
# A built-in foreground is worth trying only where this many channels lie in this range of GHz.
_SEEN_BY = {"synchrotron": (1, 0, 80), "free_free": (2, 0, 80), "spinning_dust": (3, 0, 80), "dust": (1, 80, 1e6)}
_RESERVED = {
    *FIGURES, "mask", "residual", "cl", "globals", "acceptance", "global_parameter",
    "stokes", "cell", "channel", "ell", "transfer", "crs", "chain", "draw",
}  # fmt: skip


class TemperatureOptions(Options):
    levels: tuple[LevelOptions, ...] | None = Field(None, min_length=1, max_length=8)


class PolarizationOptions(TemperatureOptions):
    components: Names | None = Field(None, min_length=1)
    spectral_parameters: Literal["best", "temperature", "polarization"] = "best"
    patch_nside: Annotated[Literal[0, 1, 2, 4, 8], BeforeValidator(int)] = 0


class GlobalOptions(Options):
    """`gain_prior` and `shift_prior` are relative widths; zero fixes them."""

    offsets: bool = True
    gain_prior: float = Field(0.02, ge=0, le=0.2)
    shift_prior: float = Field(0.0, ge=0, le=0.05)
    references: Names | None = Field(None, min_length=1)
    offset_references: Names | None = Field(None, min_length=1)


class Commander(Separator):
    """The Bayesian parametric fit of Appendix A, on a ladder of resolutions. See docs/commander.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=32).sky("planck2015")
    >>> Commander().fit(sky, compute=False)["level"].values.tolist()
    ['t1', 't2', 'p1', 'p2']
    """

    method: ClassVar[str] = "commander"
    version: ClassVar[int] = 3
    solution_type: ClassVar[type[Solution]] = CommanderSolution

    components: Annotated[dict[str, Component], Named] | None = Field(None, min_length=1, max_length=12)
    temperature: bool = True
    t: TemperatureOptions = TemperatureOptions()
    p: PolarizationOptions = PolarizationOptions()
    globals: GlobalOptions = GlobalOptions()
    mode: Literal["maximum", "gibbs"] = "maximum"
    sampling: Sampling = Sampling()
    model_error: float = Field(0.0, ge=0, le=1)
    iterations: int = Field(50, ge=1, le=10_000)
    source_threshold: float = Field(5.0, ge=4)
    co_threshold: float | None = Field(None, gt=0)
    fill_tolerance: float = Field(TOLERANCE, ge=1e-10, le=0.1)
    seed: int = Field(0, ge=0)

    def build(self, cubes: Cubes, resolution: Resolution, fields: int, coverage: Coverage) -> Solution:
        if not self.temperature and (fields == 1 or self.mode == "gibbs"):
            raise InputError("commander's temperature: false needs Q and U, and leaves nothing for mode: gibbs")
        levels = [
            level
            for group, options in enumerate((self.t, self.p)[: 1 + (fields > 1)])
            if group or self.temperature
            for level in ladder(cubes, group, resolution, options.levels)
        ]
        cubes = {name: cube for name, cube in cubes.items() if any(name in level.channels for level in levels)}
        dataset = self.described(self._layout(cubes, levels, resolution.lmax, fields), cubes, resolution)
        dataset["transfer"][0] *= self.temperature
        alms, deconvolution = channel_harmonics(dataset["channel_lmax"], full_maps(cubes), cubes)
        whole = if_distinct(map(whole_block, alms), cubes, fields, first=int(not self.temperature))
        graphs = [LevelGraph(level, dataset, whole, deconvolution) for level in levels]
        fit = LadderFit(self, graphs, channel_noise(dataset["channel_lmax"], whole, coverage), coverage)
        dataset = dataset.assign(fit.variables())

        filled = [task(operator.getitem, fill, 0) for fill in fit.fills]
        hybrid, unmasked = task(_hybrid, tuple(levels), filled, dataset["transfer"].values), CommanderSolution(dataset)
        linear = unmasked.combine(calibrated(alms, unmasked.frozen("gain")), deconvolution)
        dataset = with_offset(dataset, task(operator.sub, hybrid, whole_block(linear)))
        last = {level.group: fit.masks[level.name] for level in levels}
        masks = task(_confidence, [last.get(group) for group in range(coverage.groups)], resolution.nside)
        fitted = da.from_delayed(hybrid, linear.shape, np.complex64)
        return CommanderSolution(with_mask(dataset, masks, coverage), fitted)

    def given_components(self, level: Level) -> list[str]:
        """Those that the user has fixed for a level: its own or, on the first, those of its field."""
        of_field = self.p.components if level.group else self.components
        return list(level.options.components or (of_field if level.is_first else None) or ())

    def priors(self, graph: LevelGraph) -> Priors:
        options, names = self.globals, list(graph.level.channels)
        freq = graph.dataset["freq_ghz"].sel(channel=names).values
        check_known([*(options.references or ()), *(options.offset_references or ())], dict.fromkeys(names))
        offsets, references = (
            given and [names.index(name) for name in given] for given in (options.offset_references, options.references)
        )
        own = [name for name, one in (self.components or {}).items() if one.parameters or one.law]
        model = graph.tables.model
        movable = ~np.isin(np.array(graph.parameters)[model.owner], own) & (
            np.arange(model.owner.size) >= model.amplitudes
        )
        widths = (options.offsets, options.gain_prior, options.shift_prior)
        return Priors(*widths, offsets or None, references or None, movable, reference_channel(freq.tolist()))

    def _components(self, levels: Sequence[Level]) -> dict[str, Component]:
        """Every component that some level may fit, the main ones first."""
        named = [name for level in levels for name in level.options.components or ()]
        polarized = (self.p.components or CANDIDATES[1]) if levels[-1].group else ()
        names = dict.fromkeys([*(self.components or CANDIDATES[0]), *named, *polarized])
        ordered = [name for name in CANDIDATES[0] if name in names] + [
            name for name in names if name not in CANDIDATES[0]
        ]
        return {name: resolved(name, (self.components or {}).get(name, Component())) for name in ordered}

    def _candidates(self, level: Level, tables: Tables, names: Sequence[str], cubes: Cubes) -> np.ndarray:
        """Flags of the components that the user gives a level, or else of all that its channels can tell apart."""
        members, group = np.isin(list(cubes), level.channels), level.group
        pool = (self.p.components if group else self.components) or CANDIDATES[group]

        def unfixed_among(chosen: Sequence[str]) -> list[str]:
            flags = np.isin(names, ["cmb", *chosen])
            return np.array(names)[flags][unfixed(tables.part(flags, members, signed=group > 0).model)].tolist()

        if given := self.given_components(level):
            if free := unfixed_among(given):
                raise InputError(
                    f"the amplitudes of {', '.join(free)} cannot all be fixed by channels {', '.join(level.channels)}: "
                    "drop a component, give one an `amplitude` prior, or add channels"
                )
            return np.isin(names, ["cmb", *given])
        freq = np.array([cubes[name].attrs["freq_ghz"] for name in level.channels])
        chosen: list[str] = []
        for name in (name for name in names if name in pool):
            count, low, high = _SEEN_BY.get(name, (0, 0, 0))
            has_room = len(chosen) + 2 < max(4 if group else 3, len(set(freq)))  # a degree of freedom is left for χ²
            if has_room and ((freq > low) & (freq < high)).sum() >= count and not unfixed_among([*chosen, name]):
                chosen.append(name)
        return np.isin(names, ["cmb", *chosen])

    def _layout(self, cubes: Cubes, levels: Sequence[Level], lmax: int, fields: int) -> xr.Dataset:
        components = self._components(levels)
        names, channels, parameters = ["cmb", *components], list(cubes), parameter_names(components)
        if len(set(parameters)) < len(parameters) or _RESERVED & set(parameters):
            raise InputError(f"commander's parameters ({', '.join(parameters)}) name its maps: rename a component")
        tables, reach = build_tables(components, bandpasses(cubes)), np.full((fields, len(cubes)), -1)
        reach[0] = 2
        for level in levels:
            reach[level.rows] = np.where(
                np.isin(channels, level.channels), np.maximum(reach[level.rows], level.lmax), reach[level.rows]
            )
        discs = [(index, *disc) for index, one in enumerate(components.values(), 1) for disc in one.regions or ()]
        if cubes[channels[0]].attrs["frame"] != "galactic" and BUILT_IN["thermal_sz"].regions in [
            one.regions for one in components.values()
        ]:
            raise InputError("thermal_sz's default regions are Galactic: give `regions` in the maps' frame")
        regions, (offset, factor) = np.array(discs or [(-1, 0, 0, 0)], float), to_physical(components)
        units = ["uK_CMB", *(one.unit for one in components.values())]
        variables = {
            **stored(tables, levels, channels, lmax),
            "channel_lmax": (("field", "channel"), reach),
            "candidate": (("level", "component"), [self._candidates(level, tables, names, cubes) for level in levels]),
            "regions": (("region", "disc"), regions[:, 1:]),
            "region_component": ("region", regions[:, 0].astype(int)),
            "parameter_offset": ("parameter", offset),
            "parameter_factor": ("parameter", factor),
        }
        coords = {"field": FIELDS[:fields], "channel": channels, "component": names, "parameter": parameters}
        coords |= {"level": [level.name for level in levels], "global_parameter": GLOBALS}
        attrs = {
            "pixel_fit": [self.model_error, self.iterations],
            "parameter_units": units + [""] * (len(parameters) - len(units)),
            "fill_tolerance": self.fill_tolerance,
            "sampling": self.sampling.model_dump_json() * (self.mode == "gibbs"),
        }
        return xr.Dataset(variables, {name: labels(values) for name, values in coords.items()}, attrs)


def _hybrid(levels: Sequence[Level], filled: Sequence[np.ndarray], transfer: np.ndarray) -> np.ndarray:
    """With the monopole and dipole of the widest level, which leave none where the sky is clean."""
    hybrid = joined(levels, filled, transfer)
    for level, alm in zip(levels, filled, strict=True):
        if not level.group:
            add_filtered(hybrid[0], alm[0], np.full(2, level.window[2]))
    return hybrid


def _confidence(masks: Sequence[Any], nside: int) -> np.ndarray:
    return np.array([wholly_inside(one.confidence, nside) if one else np.zeros(npix_of(nside), bool) for one in masks])

"""Commander's frozen linear response, and the maps of its fit."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import shared_value, task, whole_block
from cubesep.cube.schema import STOKES, labels, on_healpix
from cubesep.separators.commander.ladder import Level
from cubesep.separators.commander.levels import FIGURES, LevelGraph, level_map, levels_of
from cubesep.separators.commander.sampling import Sampling, sampled
from cubesep.separators.commander.setting import GLOBALS, Setting
from cubesep.separators.coverage import within
from cubesep.separators.solution import Cubes, Solution, full_maps
from cubesep.sphere.alm import add_filtered, alm_size
from cubesep.sphere.healpix import analyse
from cubesep.sphere.windows import ratio

_FEW_PIXELS = 0.005  # of the sky: the brightest of the plane seldom fits


class CommanderSolution(Solution):
    """`weights_<level>`: how the level's CMB follows its channels in each pixel. See docs/commander.md."""

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        levels = [level for level in levels_of(self.dataset) if level.rows.stop <= max(alm.shape[-2] for alm in alms)]
        members = [self.dataset.indexes["channel"].get_indexer(list(level.channels)).tolist() for level in levels]
        fixed = shared_value((levels, members, deconvolution, self["transfer"].values))
        weights = [self.frozen(f"weights_{level.name}") for level in levels]
        return self.for_each_sky(_clean_sky, alms, task(tuple, [fixed, weights]))

    def summary(self) -> str:
        counts, residuals = (self[name].to_series() for name in ("unconverged", "fill_residual"))
        many = counts[counts > _FEW_PIXELS * 12 * self["level_nside"].values ** 2]
        notes = [f"{count} pixels of level {name} did not converge, and are masked" for name, count in many.items()]
        notes += [
            f"the fill of level {name} did not converge (residual {residual:.1g})"
            for level, (name, residual) in zip(levels_of(self.dataset), residuals.items(), strict=True)
            if residual > level.fill_tolerance(self.dataset.attrs["fill_tolerance"])
        ]
        return "; ".join(notes + ["the global parameters did not converge"] * (not self["global_converged"].values))

    def product_kinds(self) -> dict[str, str]:
        levels = self["level"].values.tolist()
        kinds = {f"level_{name}": "level" for name in levels} | {"globals": "globals"}
        if "t1" in levels and "co" in self._names("t1"):
            kinds["co"] = "co"
        return kinds | ({"samples": "samples"} if self.dataset.attrs["sampling"] else {})

    def _names(self, level: str) -> list[str]:
        return self["component"].values[self["candidate"].sel(level=level).values].tolist()

    def graphs(self, cubes: Cubes) -> dict[str, LevelGraph]:
        """The levels' fits to a sky, with the frozen components and global parameters."""
        alms, deconvolution = self.read(full_maps(cubes), cubes)
        graphs: dict[str, LevelGraph] = {}
        for index, level in enumerate(levels_of(self.dataset)):
            graph = LevelGraph(level, self.dataset, list(map(whole_block, alms)), deconvolution)
            variance, used, error = (
                whole_block(da.asarray(self[name].data)[index]) for name in ("noise_variance", "used", "model_error")
            )
            setting = graph.unchosen(variance, *map(self.frozen, ("noise_pattern", "instrument", "prior_centre")))
            graph.setting = task(_as_chosen, setting, used, graph.candidates, error)
            graph.trusted = self.frozen(f"trusted_{level.name}")
            if graph.group:
                own = task(
                    operator.getitem, self.frozen("polarized_parameters"), graph.places[graph.tables.model.amplitudes :]
                )
                temperature = [one for one in graphs.values() if not one.group]
                graph.spectral = graph.spectral_from(temperature, own, self.frozen("indices_from_t"))
            graphs[level.name] = graph
        return graphs

    def physical(self, graph: LevelGraph, scaled: Any) -> dict[str, tuple[Any, dict[str, str]]]:
        """Each of a level's parameters in its unit, NaN if its component is not used; from (..., parameter, cell)."""
        places = graph.places
        used = da.asarray(self["used"].sel(level=graph.level.name).data)[np.flatnonzero(graph.candidates)]
        blank = da.where(used[graph.tables.model.owner], np.float32(0), np.float32("nan"))
        offset, factor = (self[name].values[places] for name in ("parameter_offset", "parameter_factor"))
        unit = np.array(self.dataset.attrs["parameter_units"])[places].tolist()
        return {
            name: (offset[i] + factor[i] * scaled[..., i, :] + blank[i], {"units": unit[i]})
            for i, name in enumerate(graph.parameters)
        }

    def _level(self, name: str, cubes: Cubes) -> xr.Dataset:
        """One level's CMB before its fill, its foregrounds, χ², residuals and processing mask."""
        graph = self.graphs(cubes)[name]
        variables: dict[str, Any] = {}
        for index, (key, (maps, attrs)) in enumerate(self.physical(graph, graph.fitted).items()):
            is_amplitude = index < graph.tables.model.amplitudes
            variables[key] = (("stokes", "cell"), maps, attrs) if is_amplitude else ("cell", maps[0], attrs)
        variables |= {key: ("cell", values) for key, values in zip(FIGURES, graph.figures, strict=True)}
        variables["converged"] = ("cell", variables["converged"][1] > 0)
        variables["residual"] = (("channel", "stokes", "cell"), graph.residuals(), {"units": "uK_CMB"})
        variables["mask"] = ("cell", self[f"mask_{name}"].data)
        return self.described(graph, variables, stokes=labels(STOKES[graph.level.rows]))

    def described(self, graph: LevelGraph, variables: Any, **coords: Any) -> xr.Dataset:
        level = graph.level
        coords |= {
            "channel": labels(level.channels),
            "ell": np.arange(level.lmax + 1),
            "transfer": ("ell", level.transfer),
        }
        attrs = {"method": self.dataset.attrs["method"], "fwhm_arcmin": level.options.fwhm_arcmin}
        dataset = xr.Dataset(variables, coords, attrs)
        for name, one in dataset.items() if self.footprints is not None else ():
            if one.dims[-1:] == ("cell",):
                own = task(operator.getitem, self.footprints, slice(graph.group, graph.group + 1))
                dataset[name] = one.copy(data=within(da.asarray(one.data)[..., None, :], own)[..., 0, :])
        return on_healpix(dataset, self.dataset.attrs["frame"])

    def _co(self, _: str, cubes: Cubes) -> xr.Dataset:
        """The CO of the first level above its median, in K km/s: zero if the chosen model has none."""
        graph = self.graphs(cubes)["t1"]
        intensity = graph.fitted[0, graph.parameters.index("co")]
        intensity = intensity - da.from_delayed(
            task(_median, whole_block(intensity), self.frozen("mask_t1")), (), np.float32
        )
        return self.described(graph, {"co": ("cell", intensity, {"units": "K_RJ km/s"})}).drop_vars("channel")

    def _globals(self, *_: Any) -> xr.Dataset:
        """Each channel's `value` of each global parameter; and its `fitted` value and `error` when all were free."""
        names = {"instrument": "value", "instrument_fitted": "fitted", "instrument_error": "error"}
        return self.dataset[list(names)].rename(names).drop_vars("crs", errors="ignore").drop_attrs()

    def _samples(self, _: str, cubes: Cubes) -> xr.Dataset:
        graph = self.graphs(cubes)["t1"]
        options = Sampling.model_validate_json(self.dataset.attrs["sampling"])
        places = np.flatnonzero(np.repeat(graph.members, len(GLOBALS)))
        covariance = task(operator.getitem, self.frozen("instrument_covariance"), np.ix_(places, places))
        return sampled(self, graph, covariance, self.frozen("mask_t1"), options)


def _median(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return np.nanmedian(values[kept != 0] if kept.any() else values)


def _as_chosen(setting: Setting, used: np.ndarray, candidates: np.ndarray, model_error: float) -> Setting:
    return replace(setting, used=used[candidates] != 0, model_error=float(model_error))


def joined(levels: Sequence[Level], alms: Sequence[np.ndarray], transfer: np.ndarray) -> np.ndarray:
    """The hybrid's harmonics (field, lm), from each level's own."""
    total = np.zeros((len(transfer), alm_size(transfer.shape[1] - 1)), np.complex64)
    for level, alm in zip(levels, alms, strict=True):
        for out, row, beam in zip(total[level.rows], alm, transfer[level.rows], strict=True):
            add_filtered(out, row, ratio(level.window * beam[: level.lmax + 1], level.transfer))
    return total


def _clean_sky(frozen: Any, alms: Sequence[np.ndarray]) -> np.ndarray:
    (levels, members, deconvolution, transfer), weights = frozen
    cleaned = []
    for level, channels, rows in zip(levels, members, weights, strict=True):
        # A monopole far above the sky would drown it in rounding. What it adds is part of the fitted offset.
        window, total = level.transfer * (np.arange(level.lmax + 1) >= 2), np.zeros(1, np.float32)
        for c, weight in zip(channels, rows, strict=True):
            maps = level_map(alms[c][level.rows], deconvolution[c][level.rows, : level.lmax + 1] * window, level.nside)
            total = np.add(np.multiply(maps, weight, out=maps), total, out=maps)
        cleaned.append(analyse(total, int(np.flatnonzero(level.window).max(initial=2))))
    return joined(levels, cleaned, transfer[: max(map(len, alms))])

"""The graph of the levels' pixel fits, from a solution's small arrays and a sky."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import shared_value, task, whole_block
from cubesep.separators.commander.ladder import Level, LevelOptions
from cubesep.separators.commander.model import Model, Tables
from cubesep.separators.commander.pixels import signal
from cubesep.separators.commander.setting import GAIN, Setting
from cubesep.separators.noise import variance_through
from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import npix_of, ring_base, synthesize
from cubesep.sphere.points import pixel_values
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import cut_or_padded

_BLOCK = 1 << 20
FIGURES = ("chi2", "cmb_error", "converged", "least_foreground")
_TABLES = {
    "response": ("component", "channel"),
    "response_polynomial": ("component", "first_power", "second_power", "channel"),
    "first_parameter": ("component_edge",),
    "prior_mean": ("parameter",),
    "prior_precision": ("parameter",),
    "lower_bound": ("parameter",),
    "upper_bound": ("parameter",),
    "response_slope": ("component", "channel"),
    "polynomial_slope": ("component", "first_power", "second_power", "channel"),
}


def stored(tables: Tables, levels: Sequence[Level], names: Sequence[str], lmax: int) -> dict[str, Any]:
    """The variables that hold the tables and the levels."""
    arrays = (*tables.model, *tables[1:])
    return {
        **{name: (dims, values) for (name, dims), values in zip(_TABLES.items(), arrays, strict=True)},
        "level_fwhm_arcmin": ("level", [level.options.fwhm_arcmin for level in levels]),
        "level_nside": ("level", [level.nside for level in levels]),
        "level_lmax": ("level", [level.lmax for level in levels]),
        "level_transfer": (("level", "ell"), [cut_or_padded(level.transfer, lmax) for level in levels]),
        "level_window": (("level", "ell"), [cut_or_padded(level.window, lmax) for level in levels]),
        "in_level": (("level", "channel"), [np.isin(names, level.channels) for level in levels]),
    }


def levels_of(dataset: xr.Dataset) -> list[Level]:
    small = dataset[[name for name in map(str, dataset) if name.startswith("level_") or name == "in_level"]].compute()
    levels = []
    for name in small["level"].values:
        one = small.sel(level=name)
        settled = {"nside": int(one["level_nside"]), "channels": tuple(one["channel"].values[one["in_level"].values])}
        windows = (one[key].values[: int(one["level_lmax"]) + 1] for key in ("level_transfer", "level_window"))
        levels.append(Level(name, LevelOptions(fwhm_arcmin=float(one["level_fwhm_arcmin"]), **settled), *windows))
    return levels


def tables_of(dataset: xr.Dataset) -> Tables:
    *model, constant_slope, polynomial_slope = (dataset[name].values for name in _TABLES)
    return Tables(Model(*model), constant_slope, polynomial_slope)


class LevelGraph:
    """One level's delayed maps and, once it has a `setting`, their fit."""

    setting: Any
    trusted: Any  # its delayed confidence mask
    spectral: Any = None  # for Q and U: the delayed scaled spectral parameters (parameter, cell), at any Nside

    def __init__(
        self, level: Level, dataset: xr.Dataset, alms: Sequence[Any], deconvolution: Sequence[np.ndarray]
    ) -> None:
        self.level, self.dataset, self.group = level, dataset, level.group
        self.members = np.isin(dataset["channel"].values, level.channels)
        self.candidates = dataset["candidate"].sel(level=level.name).values
        self.tables = tables_of(dataset).part(self.candidates, self.members, signed=self.group > 0)
        self.places = np.flatnonzero(self.candidates[tables_of(dataset).model.owner])
        self.parameters = dataset["parameter"].values[self.places].tolist()
        places = np.flatnonzero(self.members).tolist()
        self.alms = [task(operator.getitem, alms[c], level.rows) for c in places]
        self.windows = [deconvolution[c][level.rows, : level.lmax + 1] * level.transfer for c in places]
        self.maps = [task(level_map, *pair, level.nside) for pair in zip(self.alms, self.windows, strict=True)]

    @property
    def noise_modes(self) -> float:
        """How many independent values the noise has over the sky, once the channels are brought to this level."""
        return 4 * np.pi * float(np.median([variance_through(w[0] ** 0, w[0]) for w in self.windows]))

    def unchosen(self, variance: Any, pattern: Any, instrument: Any, prior_centre: Any) -> Any:
        """A delayed setting with every candidate component, from arrays over all channels and parameters."""
        discs, owner = self.dataset["regions"].values, self.dataset["region_component"].values
        regions = tuple(discs[owner == index] for index in np.flatnonzero(self.candidates))
        fixed = shared_value((self.level, self.tables, self.members, regions, self.dataset.attrs["pixel_fit"]))
        return task(_setting, fixed, variance, pattern, instrument, task(operator.getitem, prior_centre, self.places))

    @cached_property
    def fitted(self) -> da.Array:
        """(stokes, row, cell), where the rows are the parameters, the weights, and `FIGURES`."""
        stokes, cells = self.level.rows.stop - self.group, npix_of(self.level.nside)
        data = da.stack([da.from_delayed(one, (stokes, cells), np.float32) for one in self.maps], axis=1)
        rows = len(self.parameters) + len(self.maps) + len(FIGURES)
        blocks = [
            da.from_delayed(
                task(_fit_block, self.setting, block, start * _BLOCK, self.spectral),
                (stokes, rows, min(_BLOCK, cells - start * _BLOCK)),
                np.float32,
            )
            for start, block in enumerate(data.rechunk((-1, -1, _BLOCK)).to_delayed(optimize_graph=False)[0, 0])
        ]
        return da.concatenate(blocks, axis=2)

    @property
    def weights(self) -> da.Array:
        return self.fitted[0, len(self.parameters) : -len(FIGURES)]

    @property
    def figures(self) -> da.Array:
        """`FIGURES` (figure, cell), with χ² summed over Q and U."""
        chi2, error, converged, foreground = self.fitted[:, -len(FIGURES) :].transpose(1, 0, 2)
        return da.stack([chi2.sum(axis=0), error[0], converged.min(axis=0), foreground.max(axis=0)])

    def parameter(self, name: str) -> Any:
        return whole_block(self.fitted[:, self.parameters.index(name)])

    def residuals(self) -> da.Array:
        """The calibrated maps less the model (channel, stokes, cell)."""
        parameters = whole_block(self.fitted[:, : len(self.parameters)])
        shape = (len(self.maps), len(self.fitted), self.fitted.shape[2])
        return da.from_delayed(task(_residuals, self.setting, self.maps, parameters), shape, np.float32)

    def spectral_from(self, temperature: Sequence[LevelGraph], own: Any, wanted: Any) -> Any:
        """Each parameter from the sharpest temperature level, up to this one's resolution, that fits its component.

        `own` (parameter, cell) serves where there is none, outside that level's confidence mask, and unless `wanted`.
        """
        model, maps, widest = self.tables.model, [], 0.7 * self.level.options.fwhm_arcmin
        near = [one for one in temperature if one.level.options.fwhm_arcmin >= widest] or temperature[:1]
        for name in self.parameters[model.amplitudes :]:
            holders = [one for one in reversed(near) if name in one.parameters]
            maps.append(
                [[one.parameter(name), one.setting, one.parameters.index(name), one.trusted] for one in holders]
            )
        return task(_first_fitted, maps, own, wanted)


def level_map(alm: np.ndarray, window: np.ndarray, nside: int) -> np.ndarray:
    return synthesize(filtered(alm, window), nside)


def _setting(
    fixed: Any, variance: np.ndarray, pattern: np.ndarray, instrument: np.ndarray, mean: np.ndarray
) -> Setting:
    level, tables, members, regions, (model_error, iterations) = fixed
    group, used, instrument = level.group, np.ones(tables.model.amplitudes, bool), instrument[members]
    if group:
        instrument[:, :GAIN] = 0
    noise = (variance[members], pattern[group, members])
    fit = (model_error, 0 if group else int(iterations))
    return Setting(level.nside, tables, used, *noise, instrument, regions, *fit).with_prior_means(mean)


def _first_fitted(maps: Sequence[Sequence[Any]], own: np.ndarray, wanted: bool) -> list[np.ndarray]:
    chosen = list(own)
    for row, holders in enumerate(maps if wanted else ()):
        for values, setting, index, trusted in reversed(holders):
            if setting.used[setting.model.owner[index]]:
                chosen[row] = np.where(trusted, values[0], pixel_means(own[row], setting.nside))
    return chosen


def starting_values(setting: Setting, spectral: Sequence[np.ndarray] | None, pixels: np.ndarray) -> np.ndarray | None:
    if spectral is None:
        return None
    angles = ring_base(setting.nside).pix2ang(pixels)
    start = np.zeros((setting.model.mean.size, pixels.size), np.float32)
    for row, values in zip(start[setting.model.amplitudes :], spectral, strict=True):
        row[:] = pixel_values(values, angles)
    return start


def _fit_block(setting: Setting, data: np.ndarray, first: int, spectral: Sequence[np.ndarray] | None) -> np.ndarray:
    pixels = np.arange(first, first + data.shape[2])
    rows = []
    for values in data:
        fit = setting.fit(values, pixels, starting_values(setting, spectral, pixels))
        foreground = np.abs(values - fit.parameters[0]).min(axis=0)
        rows.append(np.vstack([fit.parameters, fit.weights, fit.chi2, fit.cmb_error, fit.converged, foreground]))
    return np.array(rows)


def _residuals(setting: Setting, maps: Sequence[np.ndarray], parameters: np.ndarray) -> np.ndarray:
    residuals, model = np.array(maps), setting.model
    for first in range(0, residuals.shape[2], _BLOCK):
        pixels = np.arange(first, min(first + _BLOCK, residuals.shape[2]))
        for stokes, values in enumerate(parameters[..., pixels]):
            residuals[:, stokes, pixels] = setting.calibrated(residuals[:, stokes, pixels], pixels)[0] - signal(
                model, values
            )
    return residuals

"""The graph that fits Commander: level by level, from the widest."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from cubesep.cube.lazy import lazy_variables, task, whole_block
from cubesep.errors import NOTHING_TO_FIT, InputError
from cubesep.separators.commander import masks
from cubesep.separators.commander.global_fit import (
    Priors,
    Sample,
    best_components,
    fit_globals,
    recentred,
    with_positive_floor,
)
from cubesep.separators.commander.levels import LevelGraph, level_map, starting_values, tables_of
from cubesep.separators.commander.polarization import patch_parameters
from cubesep.separators.commander.setting import GAIN, GLOBALS, NOMINAL, Setting
from cubesep.separators.components import MAIN
from cubesep.separators.covariances import fainter_share
from cubesep.separators.coverage import Coverage
from cubesep.separators.noise import PATTERN_NSIDE, ChannelNoise, variance_through
from cubesep.sphere.healpix import npix_of, ring_base
from cubesep.sphere.points import pixel_values
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import ratio

_SAMPLED_PIXELS = 40_000
_LARGEST_CHI2_RATIO = 1.03
_SAMPLED_SHARE = 0.75
_DUST_TRACER_GHZ = 250
_BY_CHANNEL = ("instrument", "instrument_fitted", "instrument_error")


class LadderFit:
    """The delayed choices, fits, masks and fills of all the levels. `options` is the Commander."""

    def __init__(self, options: Any, graphs: Sequence[LevelGraph], noise: Sequence[Any], coverage: Coverage) -> None:
        self._options, self.graphs, self._noise, self._coverage = options, graphs, noise, coverage
        dataset = graphs[0].dataset
        self._pattern = task(_patterns, noise, dataset.sizes["mask_field"])
        nominal = np.tile(NOMINAL, (dataset.sizes["channel"], 1))
        self._globals: Any = task(_unfitted_globals, nominal, dataset["prior_mean"].values)
        self._polarized: Any = np.zeros(
            (dataset.sizes["parameter"], npix_of(max(1, options.p.patch_nside))), np.float32
        )
        self._variances: list[Any] = []
        self._errors: list[Any] = []
        self._from_t: Any = False
        self.masks: dict[str, Any] = {}
        for graph in graphs:
            self._choose(graph)
            self._mask(graph)
        self.fills = [
            task(
                masks.filled_harmonics,
                graph.level,
                graph.parameter("cmb"),
                whole_block(graph.figures[1]),
                self.masks[graph.level.name],
                options.seed,
                graph.level.fill_tolerance(options.fill_tolerance),
                coverage.inside(graph.group),
            )
            for graph in graphs
        ]

    def _earlier(self, graph: LevelGraph, group: int) -> list[LevelGraph]:
        return [one for one in self.graphs[: self.graphs.index(graph)] if one.group == group]

    def _choose(self, graph: LevelGraph) -> None:
        """The level's components; on the first level of T, the global parameters; on that of P, its own indices."""
        options, level, is_first = self._options, graph.level, graph.level.is_first
        noise = [self._noise[c] for c in np.flatnonzero(graph.members).tolist()]
        self._variances.append(task(_variances, noise, graph.windows, graph.group, graph.members))
        fitted = [task(operator.getitem, self._globals, name) for name in ("instrument", "prior_centre")]
        setting = graph.unchosen(self._variances[-1], self._pattern, *fitted)
        if is_first:
            deconvolution = [ratio(window, level.transfer) for window in graph.windows]
            self._share = task(fainter_share, graph.alms, deconvolution, self._coverage.inside(graph.group))
        sample = self._sample(graph, noise, _SAMPLED_SHARE)
        given = options.given_components(level)
        if graph.group:
            places = graph.places[graph.tables.model.amplitudes :]
            if is_first:
                own = task(patch_parameters, setting, self._sample(graph, noise, 0.97), options.p.patch_nside)
                self._polarized = task(_placed, self._polarized, places, own)
            own, temperature = task(operator.getitem, self._polarized, places), self._earlier(graph, 0)
            if is_first:
                self._from_t = bool(temperature) and options.p.spectral_parameters != "polarization"
                if self._from_t and options.p.spectral_parameters == "best":
                    trials = [graph.spectral_from(temperature, own, wanted) for wanted in (True, False)]
                    self._from_t = task(_fits_as_well, setting, sample, *trials)
            graph.spectral = graph.spectral_from(temperature, own, self._from_t)
        first_guess = np.isin(graph.parameters[: graph.tables.model.amplitudes], ["cmb", *MAIN])
        if is_first and not graph.group:
            decided = task(_components_and_globals, setting, sample, options.priors(graph), first_guess, bool(given))
            self._globals = task(_over_all_channels, self._globals, decided, graph.members, graph.places)
        else:
            # Where noise dominates Q and U, a map is quieter with its dust left in. Its spectra are then far off.
            traced = graph.group > 0 and bool(graph.dataset["freq_ghz"][graph.members].max() > _DUST_TRACER_GHZ)
            fixed = np.isin(graph.parameters[: first_guess.size], ["cmb", *["dust"] * traced])
            decided = task(_components, setting, sample, graph.spectral, first_guess, bool(given), fixed)
        graph.setting = task(operator.getitem, decided, "setting")
        self._errors.append(task(operator.getitem, decided, "predicted_error"))

    def _sample(self, graph: LevelGraph, noise: Sequence[Any], share: float) -> Any:
        level = graph.level
        own = self._coverage.weight(graph.group, graph.dataset["channel"].values.tolist())
        stride = task(_stride, level.nside, self._coverage.share(graph.group))
        pixels = task(_sampled_pixels, level.nside, stride, self._share, share, own)
        beam = graph.dataset["transfer"].values[graph.group, : level.lmax + 1]
        shape = level.window * beam if (level.window * beam).any() else level.transfer * (np.arange(beam.size) >= 2)
        if not graph.group:  # more modes then count, so chance correlations with the CMB count less
            tilt = np.sqrt(np.arange(shape.size))
            shape = shape * tilt * (variance_through(tilt**0, shape) / variance_through(tilt**2, shape)) ** 0.5
        windows = [ratio(window * shape, level.transfer) for window in graph.windows]
        band = [
            task(_at, task(level_map, *pair, level.nside), pixels) for pair in zip(graph.alms, windows, strict=True)
        ]
        variance = task(_variances, noise, windows, graph.group, np.ones(len(windows), bool))
        oversampling = task(_oversampling, stride, npix_of(level.nside) / graph.noise_modes)
        return task(_as_sample, oversampling, pixels, [task(_at, one, pixels) for one in graph.maps], band, variance)

    def _mask(self, graph: LevelGraph) -> None:
        earlier, carbon = self._earlier(graph, graph.group), None
        if holders := [one for one in self._earlier(graph, 0) if "co" in one.parameters]:
            dataset = graph.dataset
            response = tables_of(dataset).model.constant[dataset.indexes["component"].get_loc("co"), graph.members]
            found = [[one.parameter("co"), one.setting, one.parameters.index("co")] for one in holders]
            own = graph.parameters.index("co") if "co" in graph.parameters else None
            mean_weights = whole_block(graph.weights.mean(axis=1))
            threshold = self._options.co_threshold
            carbon = task(_carbon, found, graph.setting, own, mean_weights, response * (not graph.group), threshold)
        self.masks[graph.level.name] = task(
            masks.level_masks,
            graph.level,
            graph.parameter("cmb"),
            whole_block(graph.figures),
            task(getattr, graph.setting, "degrees_of_freedom"),
            self.masks[earlier[-1].level.name] if earlier else None,
            carbon,
            self._options.source_threshold if earlier and not graph.group else None,
            self._coverage.inside(graph.group),
        )
        graph.trusted = task(getattr, self.masks[graph.level.name], "confidence")

    def variables(self) -> dict[str, Any]:
        dataset = self.graphs[0].dataset
        sizes = {
            **dataset.sizes,
            "pattern_cell": npix_of(PATTERN_NSIDE),
            "patch": npix_of(max(1, self._options.p.patch_nside)),
        }
        sizes |= dict.fromkeys(("flat_global", "other_flat_global"), sizes["channel"] * len(GLOBALS))
        by_name = {
            "noise_variance": self._variances,
            "noise_pattern": self._pattern,
            "used": [
                task(_placed, 0 * g.candidates, g.candidates, task(getattr, g.setting, "used")) for g in self.graphs
            ],
            "model_error": [task(getattr, graph.setting, "model_error") for graph in self.graphs],
            "indices_from_t": self._from_t,
            "predicted_error": self._errors,
            "polarized_parameters": self._polarized,
            "unconverged": [whole_block((graph.figures[2] == 0).sum()) for graph in self.graphs],
            "fill_residual": [task(operator.getitem, fill, 1) for fill in self.fills],
        }
        variables: dict[str, Any] = lazy_variables(
            task(_merged, self._globals, **by_name),
            sizes,
            noise_variance=("level channel", float),
            noise_pattern=("mask_field channel pattern_cell", np.float32),
            used=("level component", bool),
            model_error=("level", float),
            indices_from_t=("", bool),
            predicted_error=("level", float),
            polarized_parameters=("parameter patch", np.float32),
            unconverged=("level", np.int64),
            fill_residual=("level", float),
            **dict.fromkeys(_BY_CHANNEL, ("channel global_parameter", float)),
            instrument_covariance=("flat_global other_flat_global", float),
            prior_centre=("parameter", float),
            gain=("channel", float),
            global_converged=("", bool),
        )
        for graph in self.graphs:
            name, cells = graph.level.name, f"cell_{graph.level.nside}"
            variables[f"weights_{name}"] = ((f"channel_{name}", cells), graph.weights.rechunk(-1))
            for key, kept in {"mask": task(getattr, self.masks[name], "processing"), "trusted": graph.trusted}.items():
                variables[f"{key}_{name}"] = (cells, da.from_delayed(kept, (npix_of(graph.level.nside),), bool))
        return variables


def _merged(first: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    return {**first, **more}


def _placed(array: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    array = array.copy()
    array[places] = values
    return array


def _at(maps: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return maps[:, pixels]


def _patterns(noise: Sequence[ChannelNoise], groups: int) -> np.ndarray:
    return np.array([[one.pattern[min(group, len(one.pattern) - 1)] for one in noise] for group in range(groups)])


def _variances(
    noise: Sequence[ChannelNoise], windows: Sequence[np.ndarray], group: int, places: np.ndarray
) -> np.ndarray:
    variances = [variance_through(one.spectrum[group], w[0]) for one, w in zip(noise, windows, strict=True)]
    if min(variances) <= 0:
        raise InputError("commander needs each channel's noise, but the splits of one are the same map: correct them")
    return _placed(np.full(places.size, np.nan), places, np.array(variances))


def _stride(nside: int, sky_share: float) -> int:
    return int(sky_share * npix_of(nside)) // _SAMPLED_PIXELS | 1


def _oversampling(stride: int, pixels_per_mode: float) -> float:
    return max(1, pixels_per_mode / stride)


def _sampled_pixels(
    nside: int, stride: int, share: np.ndarray, largest_share: float, own: np.ndarray | None
) -> np.ndarray:
    pixels = np.arange(0, npix_of(nside), stride)
    kept = pixel_values(share, ring_base(nside).pix2ang(pixels)) <= largest_share
    if own is not None:
        allowed = pixel_means(own, nside)[pixels] > 0.5
        kept = kept & allowed if (kept & allowed).sum() > 0.2 * allowed.sum() else allowed
    if kept.sum() < 20:
        raise InputError(NOTHING_TO_FIT)
    return pixels[kept]


def _as_sample(
    oversampling: float,
    pixels: np.ndarray,
    data: Sequence[np.ndarray],
    band: Sequence[np.ndarray],
    variance: np.ndarray,
) -> Sample:
    return Sample(pixels, np.array(data), np.array(band), variance, oversampling)


def _fits_as_well(setting: Setting, sample: Sample, *spectral: Sequence[np.ndarray]) -> bool:
    """Whether Q and U accept the temperature's indices, which take in whatever its model misses, beside their own."""
    of_t, own = (
        sum(
            setting.fit(data, sample.pixels, starting_values(setting, maps, sample.pixels)).chi2.mean()
            for data in sample.data.swapaxes(0, 1)
        )
        for maps in spectral
    )
    return bool(of_t <= _LARGEST_CHI2_RATIO * own)


def _components(
    setting: Setting, sample: Sample, spectral: Any, first_guess: np.ndarray, given: bool, fixed: np.ndarray
) -> dict[str, Any]:
    start, free = starting_values(setting, spectral, sample.pixels), ~fixed
    return best_components(replace(setting, used=first_guess | given), sample, start, free & (not given))


def _components_and_globals(
    setting: Setting, sample: Sample, priors: Priors, first_guess: np.ndarray, given: bool
) -> dict[str, Any]:
    """A rich model would take wrong gains for foregrounds, so it is the first guess that is calibrated."""
    setting = replace(setting, used=first_guess | given)
    setting = with_positive_floor(setting, sample) if priors.offsets else setting
    if priors.movable.any():
        offsets = fit_globals(setting, sample, priors._replace(gain=0, shift=0))["instrument"]
        setting = recentred(replace(setting, instrument=offsets), sample, priors.movable)
    fitted = fit_globals(setting, sample, priors) | {"prior_centre": setting.model.mean}
    setting = replace(setting, instrument=fitted["instrument"])
    return fitted | _components(setting, sample, None, first_guess, given, np.arange(first_guess.size) == 0)


def _unfitted_globals(nominal: np.ndarray, prior_mean: np.ndarray) -> dict[str, Any]:
    fixed = {
        "prior_centre": prior_mean,
        "instrument": nominal,
        "instrument_fitted": nominal,
        "instrument_error": 0 * nominal,
        "gain": nominal[:, GAIN],
    }
    return fixed | {"instrument_covariance": np.zeros((nominal.size, nominal.size)), "global_converged": True}


def _over_all_channels(
    unfitted: Mapping[str, Any], fitted: Mapping[str, Any], members: np.ndarray, parameters: np.ndarray
) -> dict[str, Any]:
    result = {name: _placed(unfitted[name], members, fitted[name]) for name in _BY_CHANNEL}
    result["prior_centre"] = _placed(unfitted["prior_centre"], parameters, fitted["prior_centre"])
    flat = np.ix_(*[np.repeat(members, len(GLOBALS))] * 2)
    result["instrument_covariance"] = _placed(unfitted["instrument_covariance"], flat, fitted["covariance"])  # type: ignore[arg-type]
    return result | {"gain": result["instrument"][:, GAIN], "global_converged": fitted["converged"]}


def _carbon(
    found: Sequence[Any],
    setting: Setting,
    own: int | None,
    weights: np.ndarray,
    response: np.ndarray,
    threshold: float | None,
) -> masks.Carbon | None:
    """The sharpest CO map so far, for a level that does not fit CO itself."""
    maps = [values[0] for values, earlier, index in found if earlier.used[index]]
    if not maps or (own is not None and setting.used[own]):
        return None
    return masks.Carbon(maps[-1], float(weights @ response), threshold)

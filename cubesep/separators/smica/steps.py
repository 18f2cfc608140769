"""The three fits of D.1, and the choice of rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from cubesep.separators.gains import judged_gains
from cubesep.separators.least_variance import least_variance, least_variance_of
from cubesep.separators.smica.matching import (
    Data,
    Model,
    cmb_columns,
    fit,
    with_one_more_template,
)
from cubesep.sphere.bins import Band, bin_centres, binned

_CHANCE = 1e-3
_GROSS_MISMATCH = 30
_NEGLIGIBLE_SHARE = 0.02
LARGEST_RANK = 10


class Bins(NamedTuple):
    edges: np.ndarray
    reach: np.ndarray  # the last multipole of each channel

    @property
    def centres(self) -> np.ndarray:
        return bin_centres(self.edges)

    @property
    def used(self) -> np.ndarray:
        """The channels (bin, channel) that reach as far as a bin's weights, which fade out at the next bin's centre."""
        return self.reach >= np.append(self.centres[1:], self.edges[-1] - 1)[:, None]

    @property
    def bands(self) -> list[Band]:
        """The multipoles that each bin's weights reach."""
        nodes = [1, *self.centres, self.edges[-1]]
        return [Band(None, int(low) + 1, math.ceil(high) - 1) for low, high in zip(nodes, nodes[2:], strict=False)]

    def data(self, spectra: np.ndarray, window: np.ndarray, share_of_modes: float) -> Data:
        """Binned covariances, from cross-spectra (row, row, ell) that were taken through a common `window`."""
        covariance = np.moveaxis(binned(spectra, self.edges) / binned(window**2, self.edges), -1, 0)
        return Data(covariance, np.diff(self.edges**2) * share_of_modes, len(spectra) // len(self.reach))


def _rising_ranks(data: Data, rank: int | None, iterations: int, free_gains: tuple[int, ...] = ()) -> list[Model]:
    """Up to `rank`, or else to the first whose mismatch chance explains: more templates would only fit the noise."""
    start = Model(data, np.ones(data.channels), np.empty((data.fields, data.channels, 0)), data.first_guess)
    model, models = replace(start, free_gains=free_gains), []
    for _ in range(rank or _largest_rank(data.channels)):
        models.append(model := fit(with_one_more_template(model), iterations))
        if not rank and chdtrc(max(1, model.degrees_of_freedom.sum()), max(0, model.mismatch.sum())) > _CHANCE:
            break
    return models


def _largest_rank(channels: int) -> int:
    """With one template fewer than channels, the model can match anything. Few channels need that all the same."""
    return min(channels - 1 if channels <= 4 else channels - 2, LARGEST_RANK)


def calibration(data: Data, reference: int, rank: int | None, iterations: int) -> dict[str, Any]:
    """The first fit: a, relative to the `reference` channel. `gain` is a if it differs from ones beyond chance."""
    free = tuple(c for c in range(data.channels) if c != reference)
    model = _rising_ranks(data, rank, iterations, free)[-1]
    # What the model misses acts as more noise.
    covariance = model.shared_covariance[: len(free), : len(free)]
    covariance = covariance * max(1, model.mismatch.sum() / max(1, model.degrees_of_freedom.sum()))
    error = np.insert(np.sqrt(np.diag(covariance)), reference, 0)
    known, differs = judged_gains(model.gain[list(free)], covariance)
    free = tuple(np.array(free)[known].tolist())
    start = np.where(np.isin(np.arange(data.channels), free), model.gain, 1)
    gain = fit(replace(model, gain=start, free_gains=free), iterations).gain
    return {
        "calibration": gain,
        "calibration_error": error,
        "gain": gain if differs else np.ones_like(gain),
        "converged": model.converged,
    }


def predicted_errors(models: list[Model], importance: np.ndarray) -> np.ndarray:
    """The variance of each model's CMB error, where `importance` (bin) turns C_ℓ into the map's variance.

    To a model's own terms it adds its bias: how far it is from any richer model, beyond what chance explains.
    """
    left, chance = np.array([model.error_terms @ importance for model in models]).T
    weights = np.array([model.weights for model in models])
    apart = weights[:, None] - weights[None]
    distance = np.einsum("mnbif,bij,mnbjf,b->mn", apart, models[0].data.covariance, apart, importance)
    return (left + chance + np.triu(distance - chance, 1).max(axis=1, initial=0)) / models[0].data.fields


class Choices(NamedTuple):
    rank: int | None
    foreground_lmax: int
    model_lmax: int | None
    iterations: int


def spectra_and_weights(
    data: Data, bins: Bins, output: np.ndarray, choices: Choices, laws: Sequence[Sequence[np.ndarray]]
) -> dict[str, Any]:
    """The second and third fits, for calibrated data and an `output` window, with each field's and bin's `laws`.

    Arrays end in the bins.
    """
    count, fields, used = len(data.modes), data.fields, bins.used
    low = used.all(axis=1) & (bins.centres <= max(choices.foreground_lmax, bins.centres[0]))
    models = _rising_ranks(data.part(low), choices.rank, choices.iterations)
    importance = np.diff(bins.edges**2) * binned(output**2, bins.edges) / (4 * np.pi)
    errors = predicted_errors(models, importance[low])
    # A model that is far from the data is no guide to its own error.
    gross = [
        one.mismatch.sum() > _GROSS_MISMATCH * max(one.degrees_of_freedom.sum(), len(one.mismatch)) for one in models
    ]
    chosen = models[-1 if choices.rank or all(gross) else int(np.where(gross, np.inf, errors).argmin())]

    parts, sample = [(low, used[0], chosen)], np.zeros((count, fields * data.channels, fields))
    for channels in np.unique(used, axis=0):
        alike, ones = (used == channels).all(axis=1), np.ones(channels.sum())
        sample[np.ix_(alike, np.tile(channels, fields))] = least_variance(
            data.part(alike, channels).covariance, cmb_columns(ones, fields), fields
        )
        if (alike & ~low).any() and ones.size > chosen.rank + 1:
            part = data.part(alike & ~low, channels)
            start = Model(part, ones, chosen.mixing[:, channels], part.first_guess, free_mixing=False)
            parts.append((alike & ~low, channels, fit(start, choices.iterations)))

    result = _gathered(parts, count)
    weights, left = result.pop("weights"), result.pop("left")
    # Two channels cannot tell a template from the CMB, and their sample covariance is all that there is to know.
    last = np.isnan(left) | (data.channels == 2) | (bins.centres > (choices.model_lmax or np.inf))
    if choices.model_lmax is None:
        last |= ~low & _sample_is_as_good(data, np.nan_to_num(weights), sample, left)
    modelled = ~np.logical_or.accumulate(last)
    third = all(model.converged for where, _, model in parts[1:] if modelled[where].any())
    covariance = data.covariance.copy()
    for where, channels, model in parts:
        rows = np.tile(channels, fields)
        covariance[np.ix_(where & modelled, rows, rows)] = model.covariance[modelled[where]]
    return result | {
        "weights": _constrained_weights(covariance, used, laws),
        "modelled": modelled,
        "mixing": chosen.mixing,
        "mixing_error": chosen.mixing_error,
        "rank": chosen.rank,
        "predicted_error": np.sqrt(errors),
        "converged": [chosen.converged, third],
    }


def _constrained_weights(covariance: np.ndarray, used: np.ndarray, laws: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """As (row, field, bin). An output keeps its own field's CMB, and nulls the other's and its constraints in both."""
    fields = len(laws)
    weights = np.zeros((covariance.shape[1], fields, len(used)))
    for field, index in np.ndindex(fields, len(used)):
        rows = np.tile(used[index], fields)
        columns = np.kron(np.roll(np.eye(fields), field, axis=1), laws[field][index][used[index]])
        weights[rows, field, index] = least_variance_of(covariance[index][np.ix_(rows, rows)], columns)
    return weights


def _sample_is_as_good(data: Data, weights: np.ndarray, sample: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Where the sample's chance correlations cost next to nothing, or clearly less than the model's faults."""
    modelled, least = (np.einsum("bif,bij,bjf->b", w, data.covariance, w) for w in (weights, sample))
    chance = least * (np.count_nonzero(sample[..., 0], axis=1) - data.fields) / data.modes
    return (chance < _NEGLIGIBLE_SHARE * left) | (modelled - least > 4 * chance)


def _gathered(parts: list[tuple[np.ndarray, np.ndarray, Model]], count: int) -> dict[str, np.ndarray]:
    """The figures of models that each cover some bins and channels; NaN elsewhere."""
    fields, channels, rank = parts[0][2].mixing.shape
    shapes = {"weights": (fields * channels, fields), "foreground_spectra": (fields, rank, fields, rank)}
    shapes |= {"cmb_spectrum": (fields,), "cmb_error": (fields,), "left": (), "mismatch": (), "expected_mismatch": ()}
    shapes |= {"noise_spectrum": (fields, channels), "noise_error": (fields, channels)}
    result = {name: np.full((count, *shape), np.nan) for name, shape in shapes.items()}
    for where, kept, model in parts:
        rows, cmb = model.noise.shape[1], np.diagonal(model.cmb, axis1=1, axis2=2)
        result["weights"][np.ix_(where, np.tile(kept, fields))] = model.weights
        result["foreground_spectra"][where] = model.foreground.reshape(-1, fields, rank, fields, rank)
        result["cmb_spectrum"][where], result["cmb_error"][where] = (
            cmb,
            cmb * model.local_error[:, rows : rows + fields],
        )
        for name, values in (("spectrum", model.noise), ("error", model.noise * model.local_error[:, :rows])):
            result[f"noise_{name}"][np.ix_(where, np.arange(fields), kept)] = values.reshape(len(values), fields, -1)
        result["left"][where] = model.error_terms[0]
        result["mismatch"][where], result["expected_mismatch"][where] = model.mismatch, model.degrees_of_freedom
    return {name: values if name == "weights" else np.moveaxis(values, 0, -1) for name, values in result.items()}

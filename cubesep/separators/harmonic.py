"""What the methods with weights in ℓ share: their channels' spectra, and applying the weights."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from cubesep.cube.lazy import shared_value, task
from cubesep.cube.schema import ROWS
from cubesep.separators import covariances
from cubesep.separators.coverage import Coverage
from cubesep.separators.resolution import channel_reach
from cubesep.separators.solution import Cubes, Solution
from cubesep.sphere.alm import add_filtered, alm_size
from cubesep.sphere.windows import cut_or_padded


class HarmonicSolution(Solution):
    """`weights` (field, input_field, channel, ell) for maps with their beams undone."""

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        return self.for_each_sky(weighted_sum, alms, self.windows(deconvolution))

    def windows(self, deconvolution: Sequence[np.ndarray]) -> Any:
        """The delayed weights of the maps as they come."""
        return task(_windows, self.frozen("weights"), self["transfer"].values, shared_value(deconvolution))


def _windows(weights: np.ndarray, transfer: np.ndarray, deconvolution: Sequence[np.ndarray]) -> np.ndarray:
    undone = np.zeros(weights.shape[1:])
    for channel, window in enumerate(deconvolution):
        undone[: len(window), channel] = cut_or_padded(window, transfer.shape[1] - 1)
    return weights * transfer[:, None, None] * undone


def weighted_sum(windows: np.ndarray, alms: Sequence[np.ndarray]) -> np.ndarray:
    """Eqs. 15 and 20."""
    total = np.zeros((max(map(len, alms)), alm_size(windows.shape[-1] - 1)), np.complex64)
    for field, source, channel in np.argwhere(windows[: len(total), : len(total)].any(axis=-1)).tolist():
        add_filtered(total[field], alms[channel][source], windows[field, source, channel])
    return total


def masked_reach(cubes: Cubes, fields: int, lmax: int) -> np.ndarray:
    """How far (field, channel) each channel's spectra can be taken through a mask. The sharpest two go all the way."""
    reach = np.minimum([channel_reach(cubes, f, covariances.FAINTEST_MASKED_BEAM) for f in range(fields)], lmax)
    for field, row in enumerate(reach):
        utmost = np.minimum(channel_reach(cubes, field), lmax)
        sharpest = np.lexsort((row, utmost))[-2:]
        row[sharpest] = utmost[sharpest]
    return reach


class Group:
    """The channels that hold T, or E and B, and their spectra on parts of the sky."""

    def __init__(
        self,
        group: int,
        alms: Sequence[Any],
        deconvolution: Sequence[np.ndarray],
        channel_lmax: Any,
        coverage: Coverage,
    ) -> None:
        self.rows, reach = ROWS[group], channel_lmax.values[ROWS[group]].min(axis=0)
        self.members, self.reach = reach >= 0, reach[reach >= 0]
        self.alms = self.own(alms)
        self.deconvolution = [
            deconvolution[c][self.rows, : reach[c] + 1] for c in np.flatnonzero(self.members).tolist()
        ]
        self.window = covariances.flattening(self.deconvolution, int(reach.max()))
        self.inside = coverage.inside(group)
        self._own_weight = coverage.weight(group, channel_lmax["channel"].values.tolist())
        self.share = task(covariances.fainter_share, self.alms, self.deconvolution, self.inside)

    def own(self, alms: Sequence[Any]) -> list[Any]:
        return [task(operator.getitem, alms[c], self.rows) for c in np.flatnonzero(self.members).tolist()]

    def spectra(self, fraction: float | None, alms: Sequence[Any] | None = None) -> tuple[Any, Any]:
        """Delayed cross-spectra through `window` on the faintest `fraction` of the sky, and its share of the modes."""
        weights = task(covariances.sky_weights, self.share, fraction, self._own_weight, self.window.size - 1)
        pairs = zip(alms or self.alms, self.deconvolution, strict=True)
        masked = [task(covariances.masked, *pair, self.window, weights) for pair in pairs]
        return task(covariances.cross_spectra, masked), task(covariances.share_of_modes, weights)

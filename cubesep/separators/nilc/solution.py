"""NILC's frozen weights, and the graph that applies them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import shared_value, task, whole_block
from cubesep.separators.nilc.bands import Channels, clean_band
from cubesep.separators.solution import Solution
from cubesep.sphere.alm import add_filtered, alm_size
from cubesep.sphere.windows import ratio


@dataclass(frozen=True)
class Layout:
    """What the bands' tasks need to know that does not depend on the sky."""

    windows: np.ndarray  # (band, ell)
    used: np.ndarray  # (field, band, channel)
    deconvolution: Sequence[np.ndarray]  # per channel: (field, ell)
    transfer: np.ndarray  # (field, ell)

    def channels(self, alms: Sequence[np.ndarray], field: int, band: int) -> Channels:
        """One field of the channels that a band uses, from every channel's harmonics (field, lm)."""
        members = np.flatnonzero(self.used[field, band]).tolist()
        return Channels([alms[c][field] for c in members], [self.deconvolution[c][field] for c in members])

    def clean_band(
        self, alms: Sequence[np.ndarray], weights: np.ndarray, scale: np.ndarray, field: int, band: int
    ) -> np.ndarray:
        window = self.windows[band] * scale[field]
        return clean_band(self.channels(alms, field, band), weights[self.used[field, band]], window)

    def joined(self, bands: Sequence[Sequence[np.ndarray]], scale: np.ndarray) -> np.ndarray:
        """The harmonics (field, lm) of the output, from those of each field's cleaned bands."""
        total = np.zeros((len(bands), alm_size(self.windows.shape[1] - 1)), np.complex64)
        for field, cleaned in enumerate(bands):
            reached = self.used[field].any(axis=1) @ self.windows**2
            for window, alm in zip(self.windows, cleaned, strict=True):
                add_filtered(total[field], alm, window * ratio(self.transfer[field], scale[field] * reached))
        return total


class NILCSolution(Solution):
    """`weights` (field, band, channel, theta, phi) for the needlet `window`s, and their `mean_weight` over the sky."""

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        layout = layout_of(self.dataset, deconvolution)
        fields, bands = max(alm.shape[-2] for alm in alms), range(len(layout.windows))
        shape = (fields, alm_size(self.dataset.attrs["lmax"]))
        weights, scale = da.asarray(self["weights"].data), da.asarray(self["scale"].data)
        shared = shared_value(layout)
        if alms[0].ndim > 2:
            return self.for_each_sky(_clean_sky, alms, task(tuple, [shared, whole_block(weights), whole_block(scale)]))

        channels, scale = [whole_block(alm) for alm in alms], whole_block(scale)
        band_weights = weights.rechunk((1, 1, -1, -1, -1)).to_delayed(optimize_graph=False)[..., 0, 0, 0]
        cleaned = [
            [task(_clean_one_band, shared, channels, band_weights[f, b], scale, f, b) for b in bands]
            for f in range(fields)
        ]
        return da.from_delayed(task(Layout.joined, shared, cleaned, scale), shape, np.complex64)


def layout_of(dataset: xr.Dataset, deconvolution: Sequence[np.ndarray]) -> Layout:
    return Layout(dataset["window"].values, dataset["used"].values, deconvolution, dataset["transfer"].values)


def _clean_one_band(
    layout: Layout, alms: Sequence[np.ndarray], weights: np.ndarray, scale: np.ndarray, field: int, band: int
) -> np.ndarray:
    return layout.clean_band(alms, weights[0, 0], scale, field, band)


def _clean_sky(frozen: tuple[Layout, np.ndarray, np.ndarray], alms: Sequence[np.ndarray]) -> np.ndarray:
    layout, weights, scale = frozen
    fields = range(max(map(len, alms)))
    bands = [[layout.clean_band(alms, w, scale, f, b) for b, w in enumerate(weights[f])] for f in fields]
    return layout.joined(bands, scale)

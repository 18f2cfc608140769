"""Applying GNILC's weights: the outputs weigh the same needlet maps, which are made once for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import map_rows, shared_value, task, whole_block
from cubesep.separators.nilc.bands import grid_for, weighted_sum
from cubesep.separators.nilc.solution import Layout, NILCSolution, layout_of
from cubesep.separators.solution import Cubes, Maps
from cubesep.sphere.alm import alm_size


class SharedOutput(NILCSolution):
    """One of the `outputs` of a `whole` solution. Those that are computed together run the same tasks."""

    def __init__(self, whole: NILCSolution, outputs: Sequence[xr.Dataset], index: int) -> None:
        super().__init__(outputs[index])
        self._whole, self._outputs, self._index = whole, outputs, index

    def read(self, maps: Maps, cubes: Cubes) -> tuple[list[da.Array], list[np.ndarray]]:
        return self._whole.read(maps, cubes)

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        whole, size = self._whole, alm_size(self.dataset.attrs["lmax"])
        layouts = [layout_of(one, ()) for one in self._outputs]
        shared = shared_value(_Layouts(layout_of(whole.dataset, deconvolution), layouts))
        weights, scale = da.asarray(whole["weights"].data), whole.frozen("scale")
        fields = max(alm.shape[-2] for alm in alms)
        own = min(fields, self.dataset.sizes["field"])
        if alms[0].ndim > 2:
            shape, first = (len(layouts) * fields, size), self._index * fields
            cleaned = map_rows(_clean_skies, shape, np.complex64, *alms, shared, whole_block(weights), scale)
            return map_rows(_rows, (own, size), np.complex64, cleaned, rows=slice(first, first + own))
        channels = list(map(whole_block, alms))
        blocks = weights.rechunk((1, 1, -1, -1, -1, -1)).to_delayed(optimize_graph=False)[..., 0, 0, 0, 0]
        bands = [
            [task(_Layouts.clean_band, shared, channels, block, scale, f, b) for b, block in enumerate(blocks[f])]
            for f in range(own)
        ]
        return da.from_delayed(task(_Layouts.joined, shared, bands, scale, self._index), (own, size), np.complex64)


@dataclass(frozen=True)
class _Layouts:
    whole: Layout
    outputs: Sequence[Layout]  # each without the bands and fields that its channel does not reach

    def clean_band(
        self, alms: Sequence[np.ndarray], weights: np.ndarray, scale: np.ndarray, field: int, band: int
    ) -> list[np.ndarray]:
        """Each output's harmonics, from this band's weights (..., output, channel, theta, phi)."""
        window, used = self.whole.windows[band] * scale[field], self.whole.used[field, band]
        cleaned = [np.zeros(1, np.complex64)] * len(self.outputs)
        if wanted := [n for n, one in enumerate(self.outputs) if one.used[field : field + 1, band].any()]:
            weights = weights.reshape(weights.shape[-4:])
            needlets = self.whole.channels(alms, field, band).needlets(window, grid_for(window, len(weights[0, 0])))
            for output in wanted:
                cleaned[output] = weighted_sum(needlets, weights[output, used], window)
        return cleaned

    def joined(self, bands: Sequence[Sequence[list[np.ndarray]]], scale: np.ndarray, output: int) -> np.ndarray:
        """One output's harmonics (field, lm), from what `clean_band` gives for each field and band."""
        own = self.outputs[output]
        return own.joined([[cleaned[output] for cleaned in row] for row in bands[: len(own.used)]], scale)


def _clean_skies(*arguments: Any) -> np.ndarray:
    """Harmonics (..., output and field, lm); zero in the fields that an output lacks."""
    *alms, layouts, weights, scale = arguments
    leading, fields = alms[0].shape[:-2], max(alm.shape[-2] for alm in alms)
    result = np.zeros((*leading, len(layouts.outputs), fields, alm_size(scale.shape[1] - 1)), np.complex64)
    for index in np.ndindex(leading):
        sky = [alm[index] for alm in alms]
        bands = [[layouts.clean_band(sky, w, scale, f, b) for b, w in enumerate(weights[f])] for f in range(fields)]
        for output, out in enumerate(result[index]):
            joined = layouts.joined(bands, scale, output)
            out[: len(joined)] = joined
    return result.reshape(*leading, -1, result.shape[-1])


def _rows(alm: np.ndarray, *, rows: slice) -> np.ndarray:
    return alm[..., rows, :]

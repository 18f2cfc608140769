"""Needlet bands: where they lie, which channels reach them, and the way into and out of one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cubesep.separators.nilc.cells import add_weighted
from cubesep.sphere.alm import filtered
from cubesep.sphere.gauss_grid import GaussGrid, gauss_grid
from cubesep.sphere.needlets import band_limit, mode_count

# Wide where foregrounds and noise change slowly with ℓ; each band costs a transform per channel.
_PEAKS = (0, 45, 110, 200, 350, 600, 950, 1400, 1900, 2500, 3200, 4000, 5000, 6200, 7700, 9500, 12000, 15000)
_FEWEST_POOLED_MODES = 1000
_FEWEST_LOCAL_MODES = 5000
_DOMAIN_MODES_PER_ROOT = 8


def default_peaks(lmax: int, *, pooled: bool) -> list[int]:
    """Narrow bands at low ℓ hold few modes, and pay only where covariances are pooled.

    >>> default_peaks(1024, pooled=True), default_peaks(256, pooled=False)
    ([0, 45, 110, 200, 350, 600], [0, 200])
    """
    return [peak for peak in _PEAKS if peak < 0.88 * lmax and (pooled or not 0 < peak < 200)]


def domain_modes(window: np.ndarray, *, pooled: bool) -> float:
    """The modes in a local covariance. They grow as the root of the band's, as the precision of its power does."""
    fewest = _FEWEST_POOLED_MODES if pooled else _FEWEST_LOCAL_MODES
    return max(fewest, _DOMAIN_MODES_PER_ROOT * math.sqrt(mode_count(window)))


def domain_sigma(window: np.ndarray, modes: float) -> float:
    """The width in radians of the Gaussian domain that holds `modes`: it covers a fraction σ² of the sky."""
    return math.sqrt(modes / mode_count(window))


def cell_rows(smallest_sigma: float) -> int:
    """Enough rows of cells for each to be about as small as the smallest domain's σ."""
    return next((rows for rows in (32, 64) if math.pi / rows < 1.1 * smallest_sigma), 128)


def grid_for(window: np.ndarray, rows: int) -> GaussGrid:
    """A grid for a band times its weights, with points in every cell."""
    return gauss_grid(max(band_limit(window) + rows // 4, 2 * rows))


@dataclass(frozen=True)
class Channels:
    """One field's harmonics in the channels that a band uses, and the windows that undo their beams."""

    alms: Sequence[np.ndarray]
    deconvolution: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.alms)

    @property
    def lmax(self) -> int:
        return min(window.size for window in self.deconvolution) - 1

    def needlet(self, channel: int, window: np.ndarray, grid: GaussGrid, out: np.ndarray) -> np.ndarray:
        size = band_limit(window) + 1
        alm = filtered(self.alms[channel], window[:size] * self.deconvolution[channel][:size])
        return grid.synthesize(alm[None], out[None])[0]

    def needlets(self, window: np.ndarray, grid: GaussGrid) -> np.ndarray:
        maps = np.empty((len(self), *grid.shape), np.float32)
        for channel, out in enumerate(maps):
            self.needlet(channel, window, grid, out)
        return maps


def weighted_sum(needlets: Iterable[np.ndarray], weights: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Harmonics of the sum over channels of needlet maps times weights (channel, theta, phi)."""
    grid = grid_for(window, weights.shape[1])
    total = np.zeros(grid.shape, np.float32)
    for needlet, channel_weights in zip(needlets, weights, strict=True):
        add_weighted(total, needlet, channel_weights, grid)
    return grid.analyse(total, band_limit(window))


def clean_band(channels: Channels, weights: np.ndarray, window: np.ndarray) -> np.ndarray:
    """`weighted_sum` of the channels seen through `window`, holding one needlet map at a time."""
    if not channels:
        return np.zeros(1, np.complex64)
    grid = grid_for(window, weights.shape[1])
    scratch = np.empty(grid.shape, np.float32)
    return weighted_sum((channels.needlet(c, window, grid, scratch) for c in range(len(channels))), weights, window)

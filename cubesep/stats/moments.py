"""Variance, skewness and kurtosis of normalized maps (Section 7.1)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.healpix import analyse, npix_of
from cubesep.sphere.masks import check_enough_sky
from cubesep.stats.missing import check_observed

STATISTICS = ("variance", "skewness", "kurtosis")
_TINY = 1e-20


@dataclass(frozen=True)
class Ladder:
    """The resolutions at which a map is analysed. Their pixels are held end to end in one array."""

    steps: Sequence[Downgrade]

    @property
    def nsides(self) -> list[int]:
        return [step.nside for step in self.steps]

    @property
    def rungs(self) -> list[slice]:
        ends = np.cumsum([npix_of(nside) for nside in self.nsides]).tolist()
        return [slice(end - npix_of(nside), end) for nside, end in zip(self.nsides, ends, strict=True)]

    def maps(self, maps: np.ndarray) -> np.ndarray:
        """Maps (stokes, cell) at every resolution, by Eq. 1."""
        limits = [step.lmax for step in self.steps if step.changes_maps]
        alm = analyse(maps, max(limits)) if limits else None
        return np.concatenate([step.maps(maps, alm) for step in self.steps], axis=-1)

    def masks(self, native: np.ndarray) -> np.ndarray:
        """Masks (mask_field, cell) at every resolution."""
        return np.concatenate([check_enough_sky(step.masks(native)) for step in self.steps], axis=-1)


def expected_squares(ladder: Ladder, cmb: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """One realization's part (mask_field, cell) of the normalization: its noise² in T, and its whole P²."""
    return _squares(ladder.maps(np.concatenate([noise[:1], cmb[1:] + noise[1:]])))


def _squares(maps: np.ndarray) -> np.ndarray:
    return np.array([np.square(group).sum(axis=0) for group in (maps[:1], maps[1:]) if group.size])


def member_statistics(
    ladder: Ladder, cmb: np.ndarray, noise: np.ndarray, masks: np.ndarray, summed_squares: np.ndarray, count: int
) -> np.ndarray:
    """The statistics of one realization, normalized by all the others.

    Normalized by an ensemble that includes it, a member would look tamer than the data ever could.
    """
    maps = ladder.maps(cmb + noise)
    own = _squares(np.concatenate([ladder.maps(noise[:1]), maps[1:]]))
    return map_statistics(ladder, maps, masks, (summed_squares - own) / (count - 1))


def map_statistics(ladder: Ladder, maps: np.ndarray, masks: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """(mask_field, nside, statistic) of maps on the ladder, given their expected noise² in T and P²."""
    check_observed(maps)
    result = np.empty((len(masks), len(ladder.nsides), len(STATISTICS)))
    for step, rung in enumerate(ladder.rungs):
        kept = masks[0, rung]
        result[0, step] = temperature_moments(maps[0, rung][kept], np.maximum(expected[0, rung][kept], 0))
        if len(masks) > 1:
            kept = masks[1, rung]
            square = np.square(maps[1:, rung]).sum(axis=0)[kept]
            result[1, step] = moments(np.sqrt(square / np.maximum(expected[1, rung][kept], _TINY), dtype=np.float64))
    return result


def moments(values: np.ndarray) -> np.ndarray:
    """Variance, skewness and excess kurtosis."""
    centred = values - values.mean()
    square = centred * centred
    variance = max(square.mean(), _TINY)
    return np.array([variance, (square * centred).mean() / variance**1.5, (square * square).mean() / variance**2 - 3])


def temperature_moments(values: np.ndarray, noise_variance: np.ndarray) -> np.ndarray:
    """The CMB's variance σ₀², at which T / √(σ₀² + noise variance) has unit variance; and that map's higher moments."""
    centred, noise = values - values.mean(dtype=np.float64), noise_variance.astype(np.float64)
    square = centred * centred
    floor = 1e-9 * square.mean() + _TINY
    signal = max(square.mean() - noise.mean(), floor)
    for _ in range(50):
        inverse = 1 / (signal + noise)
        normalized = square * inverse
        mean = normalized.mean()
        step = mean * (mean - 1) / max((normalized * inverse).mean(), _TINY)  # Newton's, on 1 / mean = 1
        previous, signal = signal, max(signal + step, floor)
        if abs(signal - previous) <= 1e-7 * signal:
            break
    return np.array([signal, *moments(centred / np.sqrt(signal + noise))[1:]])

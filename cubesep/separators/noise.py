"""Each channel's noise, and its variance through a window."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, task, whole_block
from cubesep.cube.schema import split_maps
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.instrument.unshared_noise import unshared_spectra
from cubesep.separators.coverage import Coverage
from cubesep.separators.solution import channel_harmonics
from cubesep.sphere.alm import lmax_of, power_spectrum
from cubesep.sphere.bins import bin_centres, bin_edges, binned, interpolated
from cubesep.sphere.footprint import over_own_footprint
from cubesep.sphere.healpix import analyse, nside_of, pixel_arcmin
from cubesep.sphere.resample import pixel_means, resample
from cubesep.sphere.windows import cut_or_padded, gaussian_beam

PATTERN_NSIDE = 16
_LEAST_SHARE_OF_STATED = 0.6


class ChannelNoise(NamedTuple):
    spectrum: np.ndarray  # (mask_field, ell): N_ℓ as the map holds it
    pattern: np.ndarray  # (mask_field, cell): the local variance over its mean


def channel_noise(channel_lmax: xr.DataArray, alms: Sequence[Any], coverage: Coverage) -> list[Any]:
    """Delayed noise: from a half-difference; or else from variance maps or a depth; or else from the maps alone."""
    cubes, groups = {name: coverage.as_given[name] for name in channel_lmax["channel"].values}, coverage.groups
    whole = coverage.cubes
    halves = {name: half_difference(whole[name], pairs[0]) for name, cube in cubes.items() if (pairs := pairs_of(cube))}
    measured = channel_harmonics(channel_lmax.sel(channel=list(halves)), halves, whole)[0] if halves else []
    shared = dict(zip(halves, map(whole_block, measured), strict=True))
    stated, shares = [], [coverage.share(group) for group in range(groups)]
    for (name, cube), alm in zip(cubes.items(), alms, strict=True):
        stokes = min(cube.sizes["stokes"], 2 * groups - 1)
        if pairs := pairs_of(cube):
            stated.append(
                task(_measured, whole_block(as_lazy(half_difference(cube, pairs[0]))[:stokes]), shared[name], shares)
            )
        elif "variance" in cube:
            stated.append(
                task(_white, whole_block(da.asarray(cube["variance"].data)), cube.attrs["nside"], alm, shares)
            )
        elif (depth := cube.attrs.get("depth_uk_arcmin")) is not None:
            depths = np.array([depth, *[cube.attrs.get("pol_depth_uk_arcmin", math.sqrt(2) * depth)] * 2])
            variance = (depths[:, None] / pixel_arcmin(cube.attrs["nside"])) ** 2 * np.ones(12)
            stated.append(task(_white, variance, cube.attrs["nside"], alm, shares))
        else:
            stated.append(None)
    if all(pairs_of(cube) for cube in cubes.values()):
        return stated
    maps = [whole_block(as_lazy(split_maps(cube))[: 2 * groups - 1]) for cube in cubes.values()]
    completed = task(_completed, stated, maps, [cube["transfer"].values for cube in cubes.values()])
    return [task(operator.getitem, completed, index) for index in range(len(cubes))]


def _by_group(rows: np.ndarray) -> np.ndarray:
    return np.array([part.mean(axis=0) for part in (rows[:1], rows[1:]) if len(part)])


def _pattern(variance: np.ndarray) -> np.ndarray:
    coarse = min(PATTERN_NSIDE, max(2, nside_of(variance.shape[1]) // 4))
    beam = gaussian_beam(2 * pixel_arcmin(coarse), 2 * coarse)[:1]
    smooth = resample(pixel_means(variance, 2 * coarse)[:, None], beam, PATTERN_NSIDE)[:, 0]
    smooth = np.maximum(smooth, 0.05 * smooth.mean(axis=1, keepdims=True)) + 1e-30
    return smooth / smooth.mean(axis=1, keepdims=True)


def _measured(difference: np.ndarray, alm: np.ndarray, footprint_shares: Sequence[float]) -> ChannelNoise:
    """`alm` are the difference's harmonics as other methods take them, which on a footprint hold a collar too."""
    lmax = lmax_of(alm.shape[1])
    edges = bin_edges(lmax, 400, 0.1)
    difference, squares, shares = over_own_footprint(difference)
    if min(footprint_shares) < 1 or len(alm) < len(difference):
        power = power_spectrum(analyse(difference, lmax)) / shares
    else:
        power = power_spectrum(alm)
    spectrum = interpolated(binned(_by_group(power), edges), bin_centres(edges), lmax)
    return ChannelNoise(spectrum, _pattern(_by_group(squares)))


def _white(variance: np.ndarray, nside: int, alm: np.ndarray, shares: Sequence[float]) -> ChannelNoise | None:
    """None if the map has less power than that at its smallest scales, as when it was smoothed after observation."""
    diagonal = variance[{1: [0, 0, 0], 3: [0, 1, 2], 6: [0, 3, 5]}[len(variance)]] * [
        [1],
        *[[1 + (len(variance) == 1)]] * 2,
    ]
    known = np.isfinite(diagonal) & (diagonal > 0)
    if not known.any(axis=1).all():
        return None
    diagonal = _by_group(
        np.array([np.where(ok, row, np.median(row[ok])) for row, ok in zip(diagonal, known, strict=True)])[: len(alm)]
    )
    level, power = diagonal.mean(axis=1) * 4 * np.pi / (12 * nside**2), _by_group(power_spectrum(alm))
    if (power[:, -1 - power.shape[1] // 8 :].mean(axis=1) < _LEAST_SHARE_OF_STATED * min(shares) * level).any():
        return None
    return ChannelNoise(level[:, None] * np.ones(power.shape[1]), _pattern(diagonal))


def _completed(
    stated: Sequence[ChannelNoise | None], maps: Sequence[np.ndarray], transfers: Sequence[np.ndarray]
) -> list[ChannelNoise]:
    if all(stated):
        return list(stated)  # type: ignore[arg-type]
    estimated = [_by_group(spectrum) for spectrum in unshared_spectra(maps, transfers)]
    uniform = np.ones((2, 12 * PATTERN_NSIDE**2), np.float32)
    return [own or ChannelNoise(one, uniform[: len(one)]) for own, one in zip(stated, estimated, strict=True)]


def variance_through(spectrum: np.ndarray, window: np.ndarray) -> float:
    """The variance of one Stokes map whose harmonics go through a window."""
    ell = np.arange(window.size)
    return float((2 * ell + 1) @ (cut_or_padded(spectrum, window.size - 1) * window**2) / (4 * np.pi))

"""From maps to the product averages of Eq. 5."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cubesep.sphere.healpix import nside_of
from cubesep.sphere.masks import without_dipole
from cubesep.stats.n_point.sums import SUMS, polygon_sums

# Polygons are counted by the same sums, on maps w_T + λ w_P: the term in λ^k counts those with k polarized vertices.
_LAMBDAS = np.array([0.0, 1, -1, 2])
EXTRA_MAPS = _LAMBDAS.size
_LARGEST_EXACT_NSIDE = 32
_BUNDLING = 11  # at Nside 64, with 60 bins


def weighted(maps: np.ndarray, weights: np.ndarray, remove_dipole: bool) -> np.ndarray:
    """Maps (..., stokes, cell) times their weights (mask_field, cell), less T's weighted monopole and dipole."""
    maps = np.where(weights[[0, -1, -1][: maps.shape[-2]]] > 0, maps, 0)
    if remove_dipole:
        maps[..., 0, :] = without_dipole(maps[..., 0, :], weights[0])
    return (maps * weights[[0, -1, -1][: maps.shape[-2]]]).astype(np.float32)


def counting_maps(weights: np.ndarray, stokes: int) -> np.ndarray:
    maps = np.zeros((EXTRA_MAPS, stokes, weights.shape[1]), np.float32)
    maps[:, 0] = weights[0] + _LAMBDAS[:, None] * weights[-1]
    return maps


def partial_sums(
    batches: Sequence[np.ndarray], weights: np.ndarray, bins: int, pairs_only: bool, exact: bool, part: int, parts: int
) -> np.ndarray:
    """One part of the sums (map, sum, bin) of batches of weighted maps."""
    nside = nside_of(weights.shape[1])
    # A bundle is a strip across its bin. Its length in degrees, which sets the error, stays the same.
    bundling = 0 if exact or nside <= _LARGEST_EXACT_NSIDE else _BUNDLING * (nside / 64) ** 2 * min(1, 60 / bins)
    options = {"pairs_only": pairs_only, "bundling": bundling, "part": part, "parts": parts}
    return polygon_sums(np.concatenate(batches), weights.any(axis=0), bins, **options)  # type: ignore[arg-type]


def product_averages(searches: Sequence[np.ndarray], rows: Sequence[int] = range(len(SUMS))) -> np.ndarray:
    """Those functions (map, row, bin), from each search's sums. NaN where there is no polygon.

    The first maps are `counting_maps`. One function is made at a time, so that a long ensemble's are held only once.
    """
    counting = searches[0][:EXTRA_MAPS]
    by_power = np.tensordot(np.linalg.inv(np.vander(_LAMBDAS, increasing=True)), counting, 1)

    def average(row: int) -> np.ndarray:
        shape, fields = SUMS[row]
        scalar, q, u = SUMS.index((shape, "T" * len(fields))), fields.count("Q"), fields.count("U")
        count = math.comb(q + u, q) * by_power[q + u, scalar] if q + u else counting[0, scalar]
        found = count > (1e-6 * counting[-1, scalar] if q + u else 0)  # above the rounding of the interpolation
        function = np.concatenate([sums[:, row] for sums in searches])[EXTRA_MAPS:] / np.where(found, count, np.nan)
        return function - _gaussian_rhombi(average(0)) if shape == "rhombic" else function

    functions = np.empty((sum(map(len, searches)) - EXTRA_MAPS, len(rows), counting.shape[-1]))
    for index, row in enumerate(rows):
        functions[:, index] = average(row)
    return functions


def _gaussian_rhombi(two_point: np.ndarray) -> np.ndarray:
    """Wick's three pairings of a rhombus: opposite sides twice, and the two diagonals."""
    side = (np.arange(two_point.shape[1]) + 0.5) * np.pi / two_point.shape[1]
    diagonal = 2 * np.arccos(np.abs(np.cos(side) / np.cos(side / 2)).clip(max=1))
    known = np.isfinite(two_point[0])
    across = np.array([np.interp(diagonal, side[known], one[known]) for one in two_point])
    return two_point * (2 * two_point + across)

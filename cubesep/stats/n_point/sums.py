"""The sums of Eq. 5 over pixel pairs, triangles and rhombi, for sixteen maps at a time."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from cubesep.sphere.healpix import nside_of
from cubesep.stats.n_point.lanes import LANES, aligned_zeros, load, prefetch, spread, store
from cubesep.stats.n_point.polygons import Bins, Grid, bins_of, grid_of, kernel, partners_in, rings_around, triangles_in

_PAIRS = ("TT", "TQ", "TU", "QQ", "QU", "UU")
_TRIPLES = ("TTT", "TTQ", "TTU", "TQQ", "TQU", "TUU", "QQQ", "QQU", "QUU", "UUU")
# Each is a sum over every distinct way to put its fields on the vertices.
SUMS = (
    *(("two_point", fields) for fields in _PAIRS),
    *((shape, fields) for shape in ("collapsed", "equilateral") for fields in _TRIPLES),
    ("rhombic", "TTTT"),
)
_COLLAPSED, _EQUILATERAL, _RHOMBIC = 6, 16, 26

inlined = numba.njit(inline="always")


def polygon_sums(
    maps: np.ndarray, kept: np.ndarray, bins: int, *, pairs_only: bool, bundling: float, part: int = 0, parts: int = 1
) -> np.ndarray:
    """The `SUMS` (map, sum, bin) of maps (map, stokes, cell) that are zero but for the `kept` pixels.

    The `parts` share out the apexes, and add up to the whole.
    """
    count, stokes, cells = maps.shape
    grid = grid_of(nside_of(cells))
    packed = aligned_zeros(-(-count // LANES), cells, stokes)
    for start, group in zip(range(0, count, LANES), packed, strict=True):
        group[..., : count - start] = maps[start : start + LANES].T
    pixels = np.flatnonzero(kept[grid.images].any(axis=0)).astype(np.uint32)
    totals = np.zeros((2, len(packed), bins, len(SUMS), LANES))
    scratch = aligned_zeros(cells, stokes), aligned_zeros(len(SUMS))
    for apex in np.unique(grid.orbit[pixels])[part::parts]:
        images, symmetries = np.unique(grid.images[:, apex], return_index=True)
        others = pixels[grid.orbit[pixels] >= apex] if pairs_only else pixels
        arguments = (grid, bins_of(bins), pairs_only, float(bundling), *scratch, totals)
        _add_apex(packed, kept, apex, symmetries[kept[images]], others, *arguments)
    mirror_sign = np.array([(-1) ** fields.count("U") for _, fields in SUMS])
    return (totals[0] + mirror_sign[:, None] * totals[1]).transpose(0, 3, 2, 1).reshape(-1, len(SUMS), bins)[:count]


@kernel
def _add_apex(
    packed: np.ndarray,
    kept: np.ndarray,
    apex: int,
    symmetries: np.ndarray,
    others: np.ndarray,
    grid: Grid,
    bins: Bins,
    pairs_only: bool,
    bundling: float,
    ring: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
) -> None:
    starts, pixels, places, turns = rings_around(apex, others, grid.vectors, bins.cosines, not pairs_only)
    # A pair or an equilateral triangle belongs to its vertex of lowest orbit, and is shared if there are several.
    shares = ((np.sign(grid.orbit[pixels] - np.int64(apex)) + 1) / 2).astype(np.float32)
    polygons = []
    for b in range(0 if pairs_only else starts.size - 1):
        place, share = places[starts[b] : starts[b + 1]], shares[starts[b] : starts[b + 1]]
        every, edge, opening = np.ones_like(share), bins.cosines[b : b + 2], bins.openings[b, 1]
        ends, partners = partners_in(place, every, bins.cosines[1:3], bins.openings[b, 0], 1, True)
        collapsed = triangles_in(place, every, ends, partners, bundling)
        ends, partners = partners_in(place, share, edge, opening, 1, True)
        equilateral = triangles_in(place, share, ends, partners, 0.7 * bundling)  # whose turns vary more
        left = partners_in(place, share, edge, opening, 1, False)
        polygons.append((collapsed, equilateral, left, partners_in(place, share, edge, opening, -1, False)))

    polarized, present = packed.shape[2] == 3, np.empty(pixels.size, np.bool_)
    for group, maps in enumerate(packed):  # outermost, so that one group's maps stay in the cache
        for b in range(starts.size - 1):
            inside = slice(starts[b], starts[b + 1])
            for symmetry in symmetries:
                image, sign = grid.images[symmetry], 1 - 2 * (symmetry % 2)
                at = _fields_at(maps, image[apex], polarized, sign)
                _pair_sums(maps, kept, image, pixels[inside], turns[inside], sign, shares[inside], at, sums)
                if not pairs_only:
                    _gather(maps, kept, image, pixels[inside], turns[inside], sign, ring, present)
                    collapsed, equilateral, left, right = polygons[b]
                    _triangle_sums(ring, present, at, collapsed, sums[_COLLAPSED:])
                    _triangle_sums(ring, present, at, equilateral, sums[_EQUILATERAL:])
                    store(sums, _RHOMBIC, at[0] * _rhombus_sum(ring, present, shares[inside], left, right))
                total = totals[symmetry % 2, group, b]
                for row in range(_COLLAPSED if pairs_only else len(sums)):
                    for lane in range(LANES):
                        total[row, lane] += sums[row, lane]


@inlined
def _fields_at(maps: np.ndarray, pixel: int, polarized: bool, sign: int) -> Any:
    if polarized:
        return load(maps, 3 * pixel), load(maps, 3 * pixel + 1), load(maps, 3 * pixel + 2) * spread(sign)
    return load(maps, pixel), spread(0), spread(0)


@inlined
def _look_ahead(maps: np.ndarray, image: np.ndarray, pixels: np.ndarray, i: int) -> None:
    """A ring's pixels are scattered in memory, and waiting for each would take most of the time."""
    row = maps.shape[1] * image[pixels[np.uint64(min(i + 16, pixels.size - 1))]]
    prefetch(maps, row)
    prefetch(maps, row + 1)
    prefetch(maps, row + 2)


@inlined
def _turned(q: Any, u: Any, cos: float, sin: float) -> Any:
    return q * spread(cos) + u * spread(sin), u * spread(cos) - q * spread(sin)


@kernel
def _gather(
    maps: np.ndarray,
    kept: np.ndarray,
    image: np.ndarray,
    pixels: np.ndarray,
    turns: np.ndarray,
    sign: int,
    ring: np.ndarray,
    present: np.ndarray,
) -> None:
    """Copy one image of a ring, with Q and U turned towards the apex."""
    polarized = ring.shape[1] == 3
    for i in range(pixels.size):
        _look_ahead(maps, image, pixels, i)
        pixel = image[pixels[i]]
        present[i] = kept[pixel]
        t, q, u = _fields_at(maps, pixel, polarized, sign)
        store(ring, ring.shape[1] * i, t)
        if polarized:
            q, u = _turned(q, u, turns[i, 0], turns[i, 1])
            store(ring, 3 * i + 1, q)
            store(ring, 3 * i + 2, u)


@kernel
def _pair_sums(
    maps: np.ndarray,
    kept: np.ndarray,
    image: np.ndarray,
    pixels: np.ndarray,
    turns: np.ndarray,
    sign: int,
    shares: np.ndarray,
    apex: Any,
    sums: np.ndarray,
) -> None:
    tt = tq = tu = qq = qu = uu = spread(0)
    for i in range(shares.size):
        _look_ahead(maps, image, pixels, i)
        pixel = image[pixels[i]]
        if shares[i] and kept[pixel]:
            t, q, u = _fields_at(maps, pixel, maps.shape[1] == 3, sign)
            q, u = _turned(q, u, turns[i, 0], turns[i, 1])
            ta = apex[0] * spread(shares[i])
            qa, ua = _turned(apex[1], apex[2], shares[i] * turns[i, 2], shares[i] * turns[i, 3])
            tt, tq, tu = tt + ta * t, tq + ta * q + qa * t, tu + ta * u + ua * t
            qq, qu, uu = qq + qa * q, qu + qa * u + ua * q, uu + ua * u
    for row, value in enumerate((tt, tq, tu, qq, qu, uu)):
        store(sums, row, value)


@kernel
def _triangle_sums(ring: np.ndarray, present: np.ndarray, apex: Any, triangles: Any, sums: np.ndarray) -> None:
    bundles, turns, members = triangles
    ttt = ttq = ttu = tqq = tqu = tuu = qqq = qqu = quu = uuu = spread(0)
    stop = np.uint32(0)
    for n in range(len(bundles)):
        i, start, stop = bundles[n, 0], stop, bundles[n, 1]
        if not present[i]:
            continue
        ta = apex[0] * spread(turns[n, 0])
        if ring.shape[1] == 1:
            ttt += ta * load(ring, i) * _temperature_sum(ring, members, start, stop)
            continue
        t, q, u = _fields_at(ring, members[start], True, 1)
        for k in range(start + np.uint32(1), stop):
            row = 3 * members[k]
            t, q, u = t + load(ring, row), q + load(ring, row + 1), u + load(ring, row + 2)
        tb, qb, ub = _fields_at(ring, i, True, 1)
        qa, ua = _turned(apex[1], apex[2], turns[n, 1], turns[n, 2])
        qb, ub = _turned(qb, ub, turns[n, 3], turns[n, 4])
        q, u = _turned(q, u, turns[n, 5], turns[n, 6])
        tt, tq, tu, qq, qu, uu = ta * tb, ta * qb + qa * tb, ta * ub + ua * tb, qa * qb, qa * ub + ua * qb, ua * ub
        ttt, ttq, ttu = ttt + tt * t, ttq + tq * t + tt * q, ttu + tu * t + tt * u
        tqq, tqu, tuu = tqq + qq * t + tq * q, tqu + qu * t + tu * q + tq * u, tuu + uu * t + tu * u
        qqq, qqu, quu, uuu = qqq + qq * q, qqu + qu * q + qq * u, quu + uu * q + qu * u, uuu + uu * u
    for row, value in enumerate((ttt, ttq, ttu, tqq, tqu, tuu, qqq, qqu, quu, uuu)):
        store(sums, row, value)


@inlined
def _temperature_sum(ring: np.ndarray, members: np.ndarray, start: int, stop: int) -> Any:
    total = spread(0)
    for k in range(start, stop):
        total += load(ring, ring.shape[1] * members[k])
    return total


@kernel
def _rhombus_sum(ring: np.ndarray, present: np.ndarray, shares: np.ndarray, left: Any, right: Any) -> Any:
    """The apex and a pixel are the shared side, so the sum over the two tips is a product of two sums."""
    total = spread(0)
    for i in range(shares.size):
        if shares[i] and present[i]:
            tips = _temperature_sum(ring, left[1], left[0][i], left[0][i + 1])
            tips = tips * _temperature_sum(ring, right[1], right[0][i], right[0][i + 1])
            total += tips * load(ring, ring.shape[1] * i) * spread(shares[i])
    return total

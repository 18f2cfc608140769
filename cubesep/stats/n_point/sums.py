"""The sums of Eq. 5 over pixel pairs, triangles and rhombi, for sixteen maps at a time."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from cubesep.sphere.healpix import nside_of
from cubesep.stats.n_point.lanes import LANES, aligned_zeros, load, spread, store
from cubesep.stats.n_point.polygons import (
    TIPS_AT_ONCE,
    Bins,
    Grid,
    bins_of,
    grid_of,
    kernel,
    partners_in,
    rhombi_in,
    rings_around,
    triangles_in,
)

_PAIRS = ("TT", "TQ", "TU", "QQ", "QU", "UU")
_TRIPLES = ("TTT", "TTQ", "TTU", "TQQ", "TQU", "TUU", "QQQ", "QQU", "QUU", "UUU")
# Each is a sum over every distinct way to put its fields on the vertices.
SUMS = (
    *(("two_point", fields) for fields in _PAIRS),
    *((shape, fields) for shape in ("collapsed", "equilateral") for fields in _TRIPLES),
    ("rhombic", "TTTT"),
)
_WITH_APEX = np.array(
    [[_TRIPLES.index("".join(sorted(two + one, key="TQU".index))) for one in "TQU"] for two in _PAIRS]
)
_COLLAPSED, _EQUILATERAL, _RHOMBIC = 6, 16, 26
_PIXELS_PER_TILE = 3072  # whole orbits, which stay in the second-level cache while they serve as 16 images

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
    pixels = pixels[np.argsort(grid.orbit[pixels], kind="stable")]
    totals = np.zeros((2, len(packed), bins, len(SUMS), LANES))
    ring, sums = aligned_zeros(cells, stokes), aligned_zeros(2, bins, len(SUMS))
    for apex in np.unique(grid.orbit[pixels])[part::parts]:
        images, symmetries = np.unique(grid.images[:, apex], return_index=True)
        shared = (packed, kept, apex, symmetries[kept[images]], grid, bins_of(bins), sums, totals)
        _add_pairs(*shared, pixels[grid.orbit[pixels] >= apex])
        if not pairs_only:
            _add_triangles_and_rhombi(*shared, pixels, float(bundling), ring)
    mirror_sign = np.array([(-1) ** fields.count("U") for _, fields in SUMS])
    return (totals[0] + mirror_sign[:, None] * totals[1]).transpose(0, 3, 2, 1).reshape(-1, len(SUMS), bins)[:count]


@kernel
def _shares(orbits: np.ndarray, apex: int) -> np.ndarray:
    """A pair or an equilateral triangle belongs to its vertex of lowest orbit, and is shared if there are several."""
    return ((np.sign(orbits - np.int64(apex)) + 1) / 2).astype(np.float32)


@kernel
def _add_pairs(
    packed: np.ndarray,
    kept: np.ndarray,
    apex: int,
    symmetries: np.ndarray,
    grid: Grid,
    bins: Bins,
    sums: np.ndarray,
    totals: np.ndarray,
    others: np.ndarray,
) -> None:
    tiles = []
    for start in range(0, others.size, _PIXELS_PER_TILE):
        tile = others[start : start + _PIXELS_PER_TILE]
        starts, pixels, _, turns = rings_around(apex, tile, grid.vectors, bins.cosines, False)
        tiles.append((starts, pixels, turns, _shares(grid.orbit[pixels], apex)))
    for group, maps in enumerate(packed):  # outermost, so that one group's maps stay in the cache
        sums[:] = 0
        for rings in tiles:
            for symmetry in symmetries:
                _pair_sums(maps, kept, grid.images[symmetry], apex, 1 - 2 * (symmetry % 2), rings, sums[symmetry % 2])
        totals[:, group, :, :_COLLAPSED] += sums[:, :, :_COLLAPSED]


@kernel
def _add_triangles_and_rhombi(
    packed: np.ndarray,
    kept: np.ndarray,
    apex: int,
    symmetries: np.ndarray,
    grid: Grid,
    bins: Bins,
    sums: np.ndarray,
    totals: np.ndarray,
    others: np.ndarray,
    bundling: float,
    ring: np.ndarray,
) -> None:
    starts, pixels, places, turns = rings_around(apex, others, grid.vectors, bins.cosines, True)
    shares, present, polygons = _shares(grid.orbit[pixels], apex), np.empty(pixels.size, np.bool_), []
    for b in range(starts.size - 1):
        place, share = places[starts[b] : starts[b + 1]], shares[starts[b] : starts[b + 1]]
        every, edge, opening = np.ones_like(share), bins.cosines[b : b + 2], bins.openings[b, 1]
        ends, partners = partners_in(place, every, bins.cosines[1:3], bins.openings[b, 0], 1, True)
        collapsed = triangles_in(place, every, ends, partners, bundling)
        ends, partners = partners_in(place, share, edge, opening, 1, True)
        equilateral = triangles_in(place, share, ends, partners, 0.55 * bundling)  # whose turns vary more
        sides = [partners_in(place, share, edge, opening, side, False) for side in (1, -1)]
        polygons.append((collapsed, equilateral, rhombi_in(sides[0], sides[1])))
    for group, maps in enumerate(packed):
        sums[:] = 0
        for b, (collapsed, equilateral, rhombi) in enumerate(polygons):
            inside = slice(starts[b], starts[b + 1])
            for symmetry in symmetries:
                image, sign, total = grid.images[symmetry], 1 - 2 * (symmetry % 2), sums[symmetry % 2, b]
                at = _fields_at(maps, image[apex], maps.shape[1] == 3, sign)
                _gather(maps, kept, image, pixels[inside], turns[inside], sign, ring, present)
                _triangle_sums(ring, present, at, collapsed, total[_COLLAPSED:])
                _triangle_sums(ring, present, at, equilateral, total[_EQUILATERAL:])
                _add(total, _RHOMBIC, at[0] * _rhombus_sum(ring, present, shares[inside], rhombi))
        totals[:, group, :, _COLLAPSED:] += sums[:, :, _COLLAPSED:]


@inlined
def _add(sums: np.ndarray, row: int, value: Any) -> None:
    store(sums, row, load(sums, row) + value)


@inlined
def _fields_at(maps: np.ndarray, pixel: int, polarized: bool, sign: int) -> Any:
    if polarized:
        return load(maps, 3 * pixel), load(maps, 3 * pixel + 1), load(maps, 3 * pixel + 2) * spread(sign)
    return load(maps, pixel), spread(0), spread(0)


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
    store(ring, ring.shape[1] * pixels.size, spread(0))  # what the rhombi's lists are padded with
    for i in range(pixels.size):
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
    maps: np.ndarray, kept: np.ndarray, image: np.ndarray, apex: int, sign: int, rings: Any, sums: np.ndarray
) -> None:
    starts, pixels, turns, shares = rings
    polarized = maps.shape[1] == 3
    ta, q_apex, u_apex = _fields_at(maps, image[apex], polarized, sign)
    for b in range(starts.size - 1):
        tt = tq = tu = qq = qu = uu = spread(0)
        for i in range(np.uint64(starts[b]), np.uint64(starts[b + 1])):
            pixel = image[pixels[i]]
            if kept[pixel]:
                t, q, u = _fields_at(maps, pixel, polarized, sign)
                q, u = _turned(q, u, turns[i, 0], turns[i, 1])
                qa, ua = _turned(q_apex, u_apex, turns[i, 2], turns[i, 3])
                if shares[i] < 1:
                    t, q, u = t * spread(shares[i]), q * spread(shares[i]), u * spread(shares[i])
                tt, tq, tu = tt + ta * t, tq + ta * q + qa * t, tu + ta * u + ua * t
                qq, qu, uu = qq + qa * q, qu + qa * u + ua * q, uu + ua * u
        for row, value in enumerate((tt, tq, tu, qq, qu, uu)):
            _add(sums, b * sums.shape[1] + row, value)


@kernel
def _triangle_sums(ring: np.ndarray, present: np.ndarray, apex: Any, triangles: Any, sums: np.ndarray) -> None:
    bundles, turns, members = triangles
    # The products of the two other vertices, summed plainly and times the cosine and the sine of the apex's turn.
    plain = by_cos = by_sin = (spread(0), spread(0), spread(0), spread(0), spread(0), spread(0))
    scalar, stop = spread(0), np.uint32(0)
    for n in range(len(bundles)):
        i, start, stop = bundles[n, 0], stop, bundles[n, 1]
        if not present[i]:
            continue
        if ring.shape[1] == 1:
            t = spread(0)
            for k in range(start, stop):
                t += load(ring, members[k])
            scalar += load(ring, i) * t * spread(turns[n, 0])
            continue
        t, q, u = _fields_at(ring, members[start], True, 1)
        for k in range(start + np.uint32(1), stop):
            row = 3 * members[k]
            t, q, u = t + load(ring, row), q + load(ring, row + 1), u + load(ring, row + 2)
        tb, qb, ub = _fields_at(ring, i, True, 1)
        qb, ub = _turned(qb, ub, turns[n, 3], turns[n, 4])
        q, u = _turned(q, u, turns[n, 5], turns[n, 6])
        if turns[n, 0] < 1:
            t, q, u = t * spread(turns[n, 0]), q * spread(turns[n, 0]), u * spread(turns[n, 0])
        products = tb * t, tb * q + qb * t, tb * u + ub * t, qb * q, qb * u + ub * q, ub * u
        plain = _plus(plain, products, spread(1))
        by_cos, by_sin = _plus(by_cos, products, spread(turns[n, 1])), _plus(by_sin, products, spread(turns[n, 2]))
    ta, qa, ua = apex
    _add(sums, 0, ta * scalar)
    for pair in range(len(_PAIRS)):
        _add(sums, _WITH_APEX[pair, 0], ta * plain[pair])
        _add(sums, _WITH_APEX[pair, 1], qa * by_cos[pair] + ua * by_sin[pair])
        _add(sums, _WITH_APEX[pair, 2], ua * by_cos[pair] - qa * by_sin[pair])


@inlined
def _plus(a: Any, b: Any, k: Any) -> Any:
    return a[0] + b[0] * k, a[1] + b[1] * k, a[2] + b[2] * k, a[3] + b[3] * k, a[4] + b[4] * k, a[5] + b[5] * k


@kernel
def _rhombus_sum(ring: np.ndarray, present: np.ndarray, shares: np.ndarray, rhombi: Any) -> Any:
    """The apex and a pixel are the shared side, so the sum over the two tips is a product of two sums."""
    (pixels, ends, tips), rows, total = rhombi, ring.shape[1], spread(0)
    for n, i in enumerate(pixels):
        if present[i]:
            left = right = spread(0)
            k = ends[n]
            while k < ends[n + 1]:
                for j in range(TIPS_AT_ONCE):
                    left, right = left + load(ring, rows * tips[k, 0, j]), right + load(ring, rows * tips[k, 1, j])
                k += np.uint32(1)
            total += left * right * load(ring, rows * i) * spread(shares[i])
    return total

"""Which pixels form polygons with one pixel, the apex, and how Q and U turn towards their centre of mass.

All other vertices of a triangle or rhombus lie in one ring: the pixels whose distance from the apex is in one bin.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numba
import numpy as np

from cubesep.sphere.healpix import npix_of, ring_base

# The grid has many exact ties: separations of 60° or 90°, and three pixels in a line.
_TIE = 1e-9
_RADII_PER_BIN = 16
TIPS_AT_ONCE = 4

kernel = numba.njit(nogil=True, cache=True, error_model="numpy")


class Grid(NamedTuple):
    """HEALPix is the same after quarter turns and two reflections, so 16 apexes share one search for polygons."""

    vectors: np.ndarray  # (cell, 3)
    images: np.ndarray  # (16, cell): where each symmetry takes each pixel; the odd ones are mirror images
    orbit: np.ndarray  # (cell): the lowest pixel among its images


@cache
def grid_of(nside: int) -> Grid:
    vectors = ring_base(nside).pix2vec(np.arange(npix_of(nside)))
    quarter_turn = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    images = [
        ring_base(nside).vec2pix(vectors * flip @ np.linalg.matrix_power(quarter_turn, turns))
        for turns in range(4)
        for flip in ((1, 1, 1), (1, -1, 1), (1, -1, -1), (1, 1, -1))
    ]
    return Grid(vectors, np.array(images, np.uint32), np.min(images, axis=0))


class Bins(NamedTuple):
    """Equal bins from 0° to 180°. Each holds its lower edge, but no pixel pairs with itself or with its antipode."""

    cosines: np.ndarray  # (bin + 1) of the edges
    openings: np.ndarray  # (bin, [collapsed, equilateral], [least, most]): bounds on a triangle's angle at the apex


@cache
def bins_of(count: int) -> Bins:
    edges = np.linspace(0, np.pi, count + 1)
    step = edges[1] / _RADII_PER_BIN
    legs = edges[:-1, None] + step * (np.arange(_RADII_PER_BIN) + 0.5)
    cos_cos, sin_sin = (f(legs)[:, None, None, :, None] * f(legs)[:, None, None, None, :] for f in (np.cos, np.sin))
    ranges = np.column_stack([edges[:-1] - step, edges[1:] + step]).clip(0, np.pi)  # widened by the legs' rounding
    bases = np.stack(np.broadcast_arrays(ranges[1], ranges), axis=1)[..., None, None]
    angles = np.arccos(np.clip((np.cos(bases) - cos_cos) / sin_sin, -1, 1))
    openings = np.stack([angles[:, :, 0].min(axis=(2, 3)) - _TIE, angles[:, :, 1].max(axis=(2, 3)) + _TIE], axis=-1)
    return Bins(np.minimum(np.cos(edges) + _TIE, 1 - _TIE), openings)


@kernel
def double_angle(along: float, across: float) -> tuple[float, float]:
    """cos 2ψ and sin 2ψ of a direction. One of no length, from a vertex on the centre of mass, drops Q and U."""
    square = along * along + across * across
    scale = 1 / square if square > _TIE**2 else 0.0
    return (along * along - across * across) * scale, 2 * along * across * scale


@kernel
def turn_towards(x: float, y: float, z: float, to_x: float, to_y: float, to_z: float) -> tuple[float, float]:
    """The double angle, at the unit vector (x, y, z), from its meridian to the great circle through another point."""
    return double_angle(z * (x * to_x + y * to_y) - (x * x + y * y) * to_z, x * to_y - y * to_x)


@kernel
def rings_around(apex: int, pixels: np.ndarray, vectors: np.ndarray, cosines: np.ndarray, by_azimuth: bool) -> tuple:
    """`pixels` in order of bin: each bin's start, the pixels, their places and their turns.

    A place is (x, y, z, azimuth) with the apex as the pole. The turns are the double angles towards the other end
    of the pair, at the pixel and at the apex.
    """
    ax, ay, az = vectors[apex]
    across, count = math.hypot(ax, ay), cosines.size - 1
    places, keys = np.empty((pixels.size, 4)), np.empty(pixels.size, np.int64)
    sectors = 1 + by_azimuth * pixels.size // count  # a counting sort by bin and sector leaves little to sort
    first = np.zeros((count + 2) * sectors + 1, np.int64)
    rising = -cosines
    for i, pixel in enumerate(pixels):
        x, y, z = vectors[pixel, 0], vectors[pixel, 1], vectors[pixel, 2]
        x, y, z = az * (x * ax + y * ay) / across - z * across, (y * ax - x * ay) / across, x * ax + y * ay + z * az
        azimuth = math.atan2(y, x) + math.pi if by_azimuth else 0.0
        places[i, 0], places[i, 1], places[i, 2], places[i, 3] = x, y, z, azimuth
        keys[i] = np.searchsorted(rising, -z) * sectors + min(int(azimuth / (2 * math.pi) * sectors), sectors - 1)
        first[keys[i] + 1] += 1
    first = np.cumsum(first)
    order, filled = np.empty(pixels.size, np.int64), first.copy()
    for i, key in enumerate(keys):
        slot = filled[key]
        while slot > first[key] and places[order[slot - 1], 3] > places[i, 3]:
            order[slot] = order[slot - 1]
            slot -= 1
        order[slot] = i
        filled[key] += 1
    ordered, turns = np.empty_like(places), np.empty((pixels.size, 4), np.float32)
    for slot in range(order.size):
        i = order[slot]
        for axis in range(4):
            ordered[slot, axis] = places[i, axis]
        pixel = pixels[i]
        turns[slot, 0], turns[slot, 1] = turn_towards(
            vectors[pixel, 0], vectors[pixel, 1], vectors[pixel, 2], ax, ay, az
        )
        turns[slot, 2], turns[slot, 3] = double_angle(places[i, 0], places[i, 1])
    return first[sectors : (count + 2) * sectors : sectors].copy(), pixels[order], ordered, turns


@kernel
def partners_in(
    ring: np.ndarray, shares: np.ndarray, cosines: np.ndarray, opening: np.ndarray, side: int, in_line: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of a ring that has a share, the pixels to one `side` (±1) whose distance is in a bin.

    Those of pixel i are `partners[ends[i]:ends[i + 1]]`. `in_line` admits the ones on its great circle with the apex.
    """
    count = len(ring)
    x, y, z, azimuth = np.empty((4, 2 * count))  # twice round, in the direction of the side
    for j in range(2 * count):
        i = j % count if side > 0 else count - 1 - j % count
        x[j], y[j], z[j], azimuth[j] = ring[i, 0], ring[i, 1], ring[i, 2], side * ring[i, 3] + j // count * 2 * math.pi
    windows, start, stop = np.zeros((count, 3), np.int64), 0, 0
    least = opening[0] if in_line else max(opening[0], _TIE)
    for j in range(count):
        start = max(start, j + 1)
        while start < j + count and azimuth[start] - azimuth[j] < least:
            start += 1
        stop = max(stop, start)
        # Of two pixels on opposite sides of the apex, only the first takes the other.
        while stop < j + count and azimuth[stop] - azimuth[j] < min(
            opening[1], math.pi + (_TIE if in_line and stop < count else -_TIE)
        ):
            stop += 1
        i = j if side > 0 else count - 1 - j
        windows[i, 0], windows[i, 1], windows[i, 2] = j, start, stop if shares[i] else start
    ends = np.zeros(count + 1, np.uint32)
    partners, found = np.empty((windows[:, 2] - windows[:, 1]).sum() + 1, np.uint32), np.uint64(0)
    nearest, farthest = cosines[0], cosines[1]
    for i in range(count):
        j = windows[i, 0]
        for k in range(np.uint64(windows[i, 1]), np.uint64(windows[i, 2])):
            cosine = x[j] * x[k] + y[j] * y[k] + z[j] * z[k]
            wrapped = np.int64(k) - count * (k >= count)
            partners[found] = wrapped if side > 0 else count - 1 - wrapped
            found += np.uint64((cosine <= nearest) & (cosine > farthest))
        ends[i + 1] = found
    return ends, partners[:found].copy()


@kernel
def triangles_in(
    ring: np.ndarray, shares: np.ndarray, ends: np.ndarray, partners: np.ndarray, bundling: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Triangles (apex, pixel, partner), in bundles of neighbouring partners that share their three turns.

    Returns each bundle's (pixel, end among the members); its weight and its double angles at the apex, the pixel and
    the partners; and the members. A bundle holds up to `bundling`, and fewer where the centre of mass is near a
    vertex or its antipode, as the turns then vary more. `shares` are 1, 0 to leave a pixel out, or ½ if it is an
    apex too.
    """
    bundles, turns = np.empty((partners.size, 2), np.uint32), np.empty((partners.size, 7), np.float32)
    members, count, taken = np.empty(partners.size + 1, np.uint32), 0, 0
    for i in range(len(ring)):
        start, shared = taken, False
        for k in range(ends[i], ends[i + 1]):
            members[taken] = partners[k]
            taken += shares[partners[k]] > 0
            shared |= shares[partners[k]] == 0.5
        if taken == start:
            continue
        x, y, z = ring[i, 0], ring[i, 1], ring[i, 2]
        middle = members[(start + taken) // 2]
        lever = math.sqrt((x + ring[middle, 0]) ** 2 + (y + ring[middle, 1]) ** 2)
        lever = min(lever, math.sqrt(x * x + y * y))
        lever *= 1.6 if z < -0.75 else 1  # far from the apex, the error is a smaller part of the scatter
        pieces = math.ceil((taken - start) / (1 if shared else max(1.0, bundling * lever * min(1.0, 1.6 * lever))))
        stop = start
        for piece in range(pieces):
            first, stop = stop, start + (taken - start) * (piece + 1) // pieces
            cx = cy = cz = 0.0
            for k in range(first, stop):
                cx, cy, cz = cx + ring[members[k], 0], cy + ring[members[k], 1], cz + ring[members[k], 2]
            scale = 1 / math.sqrt(cx * cx + cy * cy + cz * cz)
            cx, cy, cz = cx * scale, cy * scale, cz * scale
            bundles[count, 0], bundles[count, 1] = i, stop
            turns[count, 0] = 1 / (1 + (shares[i] == 0.5) + (shares[members[first]] == 0.5))
            turns[count, 1], turns[count, 2] = double_angle(x + cx, y + cy)
            turns[count, 3], turns[count, 4] = turn_towards(x, y, z, cx, cy, cz + 1)
            turns[count, 5], turns[count, 6] = turn_towards(cx, cy, cz, x, y, z + 1)
            count += 1
    return bundles[:count].copy(), turns[:count].copy(), members[:taken].copy()


@kernel
def rhombi_in(left: tuple[np.ndarray, np.ndarray], right: tuple[np.ndarray, np.ndarray]) -> tuple:
    """The pixels that have partners on both sides, where each one's rows end, and the rows (side, tip) of partners.

    Rows are padded with the ring's length, since a loop of fixed length is much the quicker.
    """
    counts = np.diff(left[0]), np.diff(right[0])
    pixels = np.flatnonzero(np.minimum(*counts)).astype(np.uint32)
    ends = np.zeros(pixels.size + 1, np.uint32)
    ends[1:] = np.cumsum((np.maximum(*counts)[pixels] + TIPS_AT_ONCE - 1) // TIPS_AT_ONCE)
    tips = np.full((ends[-1], 2, TIPS_AT_ONCE), counts[0].size, np.uint32)
    for side, (starts, partners) in enumerate((left, right)):
        for n, i in enumerate(pixels):
            for k in range(counts[side][i]):
                tips[ends[n] + k // TIPS_AT_ONCE, side, k % TIPS_AT_ONCE] = partners[starts[i] + k]
    return pixels, ends, tips

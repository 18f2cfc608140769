"""Eq. 5 as written, over every tuple of pixels. It shares no code with the product."""

import itertools

import healpy as hp
import numpy as np


def brute_force(maps, weights, bins):
    """Every function (theta) by name, of maps (3, cell) with weights (2, cell). The rhombus is not connected."""
    nside = hp.npix2nside(maps.shape[1])
    vectors = np.array(hp.pix2vec(nside, np.arange(maps.shape[1]))).T
    theta, phi = hp.pix2ang(nside, np.arange(maps.shape[1]))
    south = np.column_stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    east = np.cross(vectors, south)
    degrees = np.degrees(np.arccos(np.clip(vectors @ vectors.T, -1, 1))).round(4)
    seen = weights.any(axis=0)
    usable = (degrees > 0) & (degrees < 180) & seen & seen[:, None]
    which = np.where(usable, np.floor(degrees * bins / 180 + 1e-9), -1).astype(int)

    def averages(vertices):
        centre, values = vectors[vertices].sum(axis=0), []
        for pixels in vertices:
            towards = (centre * south[pixels]).sum(axis=1) + 1j * (centre * east[pixels]).sum(axis=1)
            radial = (maps[1, pixels] + 1j * maps[2, pixels]) * np.exp(-2j * np.angle(towards)) * (abs(towards) > 1e-9)
            w_t, w_p = weights[:, pixels]
            values.append(
                {"T": (maps[0, pixels] * w_t, w_t), "Q": (radial.real * w_p, w_p), "U": (radial.imag * w_p, w_p)}
            )
        sums = {}
        for fields in itertools.product("TQU", repeat=len(vertices)):
            name = "".join(sorted(fields, key="TQU".index))
            sums[name] = sums.get(name, 0) + np.prod(
                [one[f] for one, f in zip(values, fields, strict=True)], axis=0
            ).sum(axis=1)
        return {name: total / count if count else np.nan for name, (total, count) in sums.items()}

    functions = {}
    for b in range(bins):
        inside = which == b
        found = {"two_point": averages(np.array(np.nonzero(np.triu(inside))))}
        for shape, base in (("collapsed", which == 1), ("equilateral", inside)):
            ends = np.array(np.nonzero(np.triu(base)))
            pair, apex = np.nonzero(inside[ends[0]] & inside[ends[1]])
            found[shape] = averages(np.array([*ends[:, pair], apex]))
        # The tips of a rhombus are any two apexes on opposite sides of an equilateral triangle's base.
        side = (np.cross(*vectors[ends[:, pair]]) * vectors[apex]).sum(axis=1)
        total, count = (
            (
                one[ends].prod(axis=0)
                * np.prod([np.bincount(pair, one[apex] * (s * side > 1e-10), ends.shape[1]) for s in (1, -1)], axis=0)
            ).sum()
            for one in (maps[0] * weights[0], weights[0])
        )
        found["rhombic"] = {"TTTT": total / count if count else np.nan}
        for shape, by_fields in found.items():
            for fields, value in by_fields.items():
                functions.setdefault(f"{shape}_{fields}", []).append(value)
    return {name: np.array(values) for name, values in functions.items()}

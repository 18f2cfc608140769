"""Points on the sphere: their harmonics, a field's values there, and the discs around them."""

from __future__ import annotations

import ducc0
import numpy as np

from cubesep.sphere.alm import lmax_of
from cubesep.sphere.healpix import npix_of, nside_of, ring_base, spin_parts
from cubesep.sphere.threads import share_of_cores


def point_harmonics(angles: np.ndarray, integrals: np.ndarray, lmax: int) -> np.ndarray:
    """Harmonics (field, lm) of delta functions at (source, [θ, φ]), with integrals (stokes, source) over the sphere."""
    values = np.asarray(integrals, np.float32)
    with share_of_cores(lmax) as threads:
        options = {"loc": angles, "lmax": lmax, "epsilon": 1e-5, "nthreads": threads}
        parts = [
            ducc0.sht.adjoint_synthesis_general(map=values[rows], spin=spin, **options)
            for spin, rows in spin_parts(len(values))
        ]
    return np.concatenate(parts)


def values_at(alm: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """I from T (1, lm), or Q and U from E and B (2, lm), as (stokes, ...) at angles (..., [θ, φ])."""
    lmax = lmax_of(alm.shape[1])
    with share_of_cores(lmax) as threads:
        values = ducc0.sht.synthesis_general(
            alm=alm, spin=2 * (len(alm) - 1), lmax=lmax, loc=angles.reshape(-1, 2), epsilon=1e-5, nthreads=threads
        )
    return values.reshape(len(alm), *angles.shape[:-1])


def pixel_values(maps: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """What maps (..., cell) of any Nside hold in the pixels under angles (..., [θ, φ])."""
    return maps[..., ring_base(nside_of(maps.shape[-1])).ang2pix(angles)]


def angles_of(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """(point, [θ, φ]) from degrees."""
    return np.radians(np.column_stack([90 - latitude, longitude % 360]))


def displaced(angles: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The points that lie small `offsets` (..., [south, east]), in radians, from angles (..., [θ, φ])."""
    theta, phi = np.moveaxis(angles, -1, 0)
    south = np.stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)], axis=-1)
    east = np.stack([-np.sin(phi), np.cos(phi), np.zeros_like(phi)], axis=-1)
    return ducc0.healpix.vec2ang(np.cross(south, east) + offsets[..., :1] * south + offsets[..., 1:] * east)


def outside_discs(angles: np.ndarray, radii: np.ndarray, nside: int) -> np.ndarray:
    """The mask that leaves out a disc around each point, and at least the pixel that it lies in."""
    base, kept = ring_base(nside), np.ones(npix_of(nside), bool)
    for centre, radius in zip(np.asarray(angles, float), radii.tolist(), strict=True):
        kept[base.ang2pix(centre)] = False
        for start, stop in base.query_disc(centre, radius).tolist():
            kept[start:stop] = False
    return kept

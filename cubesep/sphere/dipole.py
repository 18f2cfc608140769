"""Monopoles and dipoles."""

from __future__ import annotations

import math

import numpy as np

from cubesep.sphere.alm import alm_size
from cubesep.sphere.healpix import nside_of, ring_base


def dipole_basis(nside: int, pixels: np.ndarray) -> np.ndarray:
    """1, x, y and z at some pixels, as (pixel, 4)."""
    return np.column_stack([np.ones(pixels.size), ring_base(nside).pix2vec(pixels)])


def fit_dipole(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The monopole and the dipole's x, y and z that fit a map best within a mask."""
    normal, moments = np.zeros((4, 4)), np.zeros(4)
    for pixels in np.array_split(np.flatnonzero(kept), 1 + kept.size // (1 << 20)):
        basis = dipole_basis(nside_of(kept.size), pixels)
        normal, moments = normal + basis.T @ basis, moments + values[pixels] @ basis
    return np.linalg.lstsq(normal, moments)[0]


def dipole_harmonics(coefficients: np.ndarray, lmax: int) -> np.ndarray:
    """The harmonics (lm) of a monopole and a dipole's x, y and z."""
    monopole, x, y, z = coefficients * math.sqrt(4 * math.pi)
    alm = np.zeros(alm_size(lmax), np.complex64)
    alm[[0, 1, lmax + 1]] = monopole, z / math.sqrt(3), (1j * y - x) / math.sqrt(6)
    return alm

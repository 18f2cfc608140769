"""Correlation functions of fields with spin, by which the spectrum of a product of two fields is summed exactly."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from cubesep.sphere.gauss_grid import cubic_grid


def correlation(spectrum: np.ndarray, m: int, n: int) -> np.ndarray:
    """Σ (2ℓ + 1) / 4π C_ℓ d^ℓ_mn, on the rings of the cubic grid. m ≥ |n|."""
    terms = (spectrum[ell] * (2 * ell + 1) / (4 * np.pi) * d for ell, d in _wigner_d(m, n, spectrum.size - 1))
    return np.asarray(sum(terms))


def spectrum_of(values: np.ndarray, m: int, n: int, lmax: int) -> np.ndarray:
    """The inverse of `correlation`; exact for the product of two of them."""
    grid, spectrum = cubic_grid(lmax), np.zeros(lmax + 1)
    weighted = values * grid.cell_area * grid.nphi
    for ell, d in _wigner_d(m, n, lmax):
        spectrum[ell] = d @ weighted
    return spectrum


def _wigner_d(m: int, n: int, lmax: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each ℓ from m on, with d^ℓ_mn but for its sign (−1)^(m − n)."""
    x = np.cos(cubic_grid(lmax).theta)
    current = np.sqrt(math.comb(2 * m, m + n) * ((1 + x) / 2) ** (m + n) * ((1 - x) / 2) ** (m - n))
    before, step = np.zeros_like(x), 0.0
    for ell in range(m, lmax + 1):
        yield ell, current
        following = math.sqrt(((ell + 1) ** 2 - m * m) * ((ell + 1) ** 2 - n * n)) / (ell + 1)
        shifted = (2 * ell + 1) * (x - m * n / max(1, ell * (ell + 1)))
        before, current, step = current, (shifted * current - step * before) / following, following

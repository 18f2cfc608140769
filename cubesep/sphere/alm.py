"""Harmonic coefficients, packed as in healpy: m ≥ 0 only, ℓ running fastest."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numba
import numpy as np


def alm_size(lmax: int) -> int:
    """The number of coefficients up to `lmax`.

    >>> alm_size(2), lmax_of(6)
    (6, 2)
    """
    return (lmax + 1) * (lmax + 2) // 2


def lmax_of(size: int) -> int:
    return (math.isqrt(8 * size + 1) - 3) // 2


@numba.njit(nogil=True, cache=True)
def _add_filtered(out: np.ndarray, lmax_out: int, alm: np.ndarray, lmax_in: int, window: np.ndarray) -> None:
    top = min(lmax_in, lmax_out, window.size - 1)
    for m in range(top + 1):
        source = alm[m * (2 * lmax_in + 1 - m) // 2 :]
        target = out[m * (2 * lmax_out + 1 - m) // 2 :]
        for ell in range(m, top + 1):
            target[ell] += complex(source[ell].real * window[ell], source[ell].imag * window[ell])


def add_filtered(out: np.ndarray, alm: np.ndarray, window: np.ndarray) -> None:
    """Add `window[ℓ] * alm` to `out`, one field each, up to the lowest of the three band limits."""
    _add_filtered(out, lmax_of(out.size), alm, lmax_of(alm.size), np.ascontiguousarray(window, np.float64))


def filtered(alm: np.ndarray, window: np.ndarray) -> np.ndarray:
    """`window[..., ℓ] * alm[..., ℓm]`, cut or padded to the window's band limit."""
    out = np.zeros((*alm.shape[:-1], alm_size(window.shape[-1] - 1)), np.complex64)
    windows = np.broadcast_to(window, (*alm.shape[:-1], window.shape[-1]))
    for index in np.ndindex(alm.shape[:-1]):
        add_filtered(out[index], alm[index], windows[index])
    return out


def filtered_sum(alms: Sequence[np.ndarray], windows: Sequence[np.ndarray], lmax: int) -> np.ndarray:
    """Σ `window[field, ℓ] * alm[field, ℓm]` over harmonics that may differ in band limit."""
    total = np.zeros((len(windows[0]), alm_size(lmax)), np.complex64)
    for alm, window in zip(alms, windows, strict=True):
        for out, row, factor in zip(total, alm, window, strict=True):
            if factor.any():
                add_filtered(out, row, factor)
    return total


def multipole_block(alm: np.ndarray, ell: int) -> np.ndarray:
    """The 2ℓ + 1 real degrees of freedom of one multipole; their mean square estimates C_ℓ."""
    m = np.arange(ell + 1)
    row = alm[m * (2 * lmax_of(alm.size) + 1 - m) // 2 + ell].astype(np.complex128)
    return np.concatenate([row[:1].real, math.sqrt(2) * row[1:].real, math.sqrt(2) * row[1:].imag])


def power_spectrum(alm: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
    """C_ℓ (..., ell) of harmonics (..., lm), or their cross-spectrum with `other`."""
    lmax = lmax_of(alm.shape[-1])
    other = alm if other is None else np.broadcast_to(other, alm.shape)
    total = np.zeros((*alm.shape[:-1], lmax + 1))
    for index in np.ndindex(alm.shape[:-1]):
        _add_products(total[index], alm[index], other[index])
    return total / (2 * np.arange(lmax + 1) + 1)


@numba.njit(nogil=True, cache=True)
def _add_products(total: np.ndarray, alm: np.ndarray, other: np.ndarray) -> None:
    start = 0
    for m in range(total.size):
        first, second, out, copies = alm[start:], other[start:], total[m:], 2.0 if m else 1.0
        for step in range(out.size):
            out[step] += copies * (first[step].real * second[step].real + first[step].imag * second[step].imag)
        start += out.size


def inner_product(alm: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The integral over the sphere of the product of two fields (..., lm)."""
    products, m_zero = (alm * np.conj(other)).real, slice(lmax_of(alm.shape[-1]) + 1)
    return 2 * products.sum(axis=-1, dtype=float) - products[..., m_zero].sum(axis=-1, dtype=float)


def mixed(matrix: np.ndarray, alm: np.ndarray) -> np.ndarray:
    """Σ `matrix[row, field, ℓ] * alm[field, ℓm]`, as (row, lm)."""
    rows = np.broadcast_to(alm[:, None], (len(alm), len(matrix), alm.shape[-1]))
    return filtered_sum(list(rows), list(matrix.swapaxes(0, 1)), matrix.shape[-1] - 1)


def white_alm(rng: np.random.Generator, lmax: int) -> np.ndarray:
    """Gaussian coefficients with C_ℓ = 1. A higher `lmax` leaves the lower multipoles as they were."""
    by_ell = rng.standard_normal(2 * alm_size(lmax), np.float32).view(np.complex64)
    return _order_by_m(by_ell, lmax)


@numba.njit(nogil=True, cache=True)
def _order_by_m(by_ell: np.ndarray, lmax: int) -> np.ndarray:
    alm = np.empty_like(by_ell)
    position = 0
    for m in range(lmax + 1):
        for ell in range(m, lmax + 1):
            draw = by_ell[ell * (ell + 1) // 2 + m]
            alm[position] = draw * math.sqrt(0.5) if m else draw.real
            position += 1
    return alm

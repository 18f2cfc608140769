"""Needlet windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cubesep.sphere.windows import gaussian_beam

_NEGLIGIBLE_SQUARE = 1e-4


def cosine_windows(peaks: Sequence[int], lmax: int) -> np.ndarray:
    """Windows (band, ℓ) of Appendix B, each spanning its neighbours' peaks. Their squares sum to one.

    The first and last stay at one beyond their peaks, so no multipole up to `lmax` is lost.

    >>> cosine_windows([0, 2], 3).round(3)
    array([[1.   , 0.707, 0.   , 0.   ],
           [0.   , 0.707, 1.   , 1.   ]])
    """
    position = np.interp(np.arange(lmax + 1), peaks, np.arange(len(peaks)))
    distance = np.abs(position - np.arange(len(peaks))[:, None])
    return np.where(distance < 1, np.cos(distance * np.pi / 2), 0.0)


def gaussian_windows(fwhms_arcmin: Sequence[float], lmax: int) -> np.ndarray:
    """Windows whose squares are the differences of the squares of ever narrower Gaussian beams."""
    beams = [np.zeros(lmax + 1), *(gaussian_beam(fwhm, lmax)[0] for fwhm in fwhms_arcmin), np.ones(lmax + 1)]
    return _without_tails(np.diff(np.square(beams), axis=0))


def mexican_windows(base: float, groups: Sequence[int], lmax: int) -> np.ndarray:
    """Mexican needlets u e^−u, with u = ℓ(ℓ+1) / base^2(j+1), merged from each j of `groups` to the next."""
    ell, count = np.maximum(np.arange(lmax + 1), 1), int(math.log(5 * lmax, base)) + 1
    u = ell * (ell + 1) / base ** (2.0 * np.arange(1, count + 1))[:, None]
    squares = np.add.reduceat((u * np.exp(-u)) ** 2, sorted({0, *(j for j in groups if j < count)}))
    return _without_tails(squares / squares.sum(axis=0))


def _without_tails(squares: np.ndarray) -> np.ndarray:
    """So that each band has an end, and the squares still sum to one."""
    squares = np.maximum(squares - _NEGLIGIBLE_SQUARE, 0)
    return np.sqrt(squares / squares.sum(axis=0))


def band_limit(window: np.ndarray) -> int:
    """The last multipole at which a window is not zero."""
    return int(np.flatnonzero(window)[-1])


def mode_count(window: np.ndarray) -> float:
    """The independent modes in the variance of a white field seen through a window."""
    multiplicity = 2 * np.arange(window.size) + 1
    return float((multiplicity @ window**2) ** 2 / (multiplicity @ window**4))

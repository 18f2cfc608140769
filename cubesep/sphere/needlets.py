"""Needlet windows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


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


def band_limit(window: np.ndarray) -> int:
    """The last multipole at which a window is not zero."""
    return int(np.flatnonzero(window)[-1])


def mode_count(window: np.ndarray) -> float:
    """The independent modes in the variance of a white field seen through a window."""
    multiplicity = 2 * np.arange(window.size) + 1
    return float((multiplicity @ window**2) ** 2 / (multiplicity @ window**4))

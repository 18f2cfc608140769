"""Which fitted gains a method adopts, and the channel that they are relative to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.stats import chi2

_REFERENCE_GHZ = 143
_LARGEST_ERROR = 0.005
_CHANCE = 1e-3


def reference_channel(freq_ghz: Sequence[float]) -> int:
    """The one that holds the CMB most cleanly.

    >>> reference_channel([30, 100, 200, 353])
    2
    """
    return int(np.abs(np.log(np.divide(freq_ghz, _REFERENCE_GHZ))).argmin())


def judged_gains(gains: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, bool]:
    """Flags of the gains that are free and well measured, and whether those together differ from one beyond chance.

    >>> measured, differ = judged_gains(np.array([1, 1.01, 1.2]), np.diag([0, 0.001, 0.01]) ** 2)
    >>> measured.tolist(), differ
    ([False, True, False], True)
    """
    variance = np.diag(covariance)
    measured = (variance > 0) & (variance < _LARGEST_ERROR**2)
    excess, among = gains[measured] - 1, covariance[np.ix_(measured, measured)]
    return measured, bool(excess.size and chi2.sf(excess @ np.linalg.solve(among, excess), excess.size) < _CHANCE)

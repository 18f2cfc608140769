"""Where the data fall among their realizations."""

from __future__ import annotations

from typing import Any

import numpy as np

_FLOAT32_NOISE = 1e-5


def lower_tail(value: Any, members: Any) -> Any:
    """The fraction of `members` (realization, ...) below `value`. Ties count half."""
    return ((members < value).mean(axis=0) + (members <= value).mean(axis=0)) / 2


def chi_squared(values: np.ndarray) -> tuple[np.ndarray, int]:
    """The χ² of each row of (sky, bin) against the mean and covariance of the others; and its degrees of freedom.

    Members of an ensemble fit its covariance too well. With each left out in turn, and the data as one more row,
    all are treated alike, so the data's rank is uniform for any distribution.
    """
    count, centred = len(values), values - values.mean(axis=0)
    modes, sizes, _ = np.linalg.svd(centred / np.maximum(centred.std(axis=0), 1e-300), full_matrices=False)
    modes = modes[:, sizes > _FLOAT32_NOISE * sizes[0]]
    leverage, freedom = np.square(modes).sum(axis=1) * count / (count - 1), modes.shape[1]
    # Sherman and Morrison's formula removes a row. The scale is Hartlap's, which makes the mean the degrees of freedom.
    return (count - freedom - 3) * leverage / np.maximum(1 - leverage, 1e-15), freedom

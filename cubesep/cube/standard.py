"""From pixel values as users hold them to the cube's own form."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.healpix import checked_nside, nested_to_ring
from cubesep.sphere.inpaint import Inpainter, is_footprint

_UNSEEN_SCALE = 1e29  # HEALPix marks missing pixels with −1.6375e30


def with_nan_for_missing(values: np.ndarray, scale: np.ndarray | float = 1.0) -> np.ndarray:
    """A scaled float32 copy, in which UNSEEN, masked and infinite values are NaN."""
    values = np.ma.filled(values.astype(np.float32), np.nan) if np.ma.isMaskedArray(values) else values
    with np.errstate(over="ignore", invalid="ignore"):
        result = np.multiply(values, np.asarray(scale, np.float32), dtype=np.float32, casting="unsafe", order="C")
        if not (values.min() > -_UNSEEN_SCALE and values.max() < _UNSEEN_SCALE):
            result[~(np.abs(values) < _UNSEEN_SCALE)] = np.nan
    return result


def standardize(
    values: np.ndarray, microkelvin: np.ndarray | float, *, nested: bool, iau: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Maps (stokes, cell) in µK_CMB, RING and COSMO, and which of their pixels (mask_field, cell) were observed.

    Small holes are filled from their neighbours. A footprint keeps NaN outside.
    """
    scale = microkelvin * np.array([1, 1, -1 if iau else 1])[: len(values)]
    maps = with_nan_for_missing(values, scale[:, None])
    if nested:
        maps = nested_to_ring(maps)
    groups = [group for group in (maps[:1], maps[1:]) if group.size]
    observed = np.array([np.isfinite(group).all(axis=0) for group in groups])
    for group, seen in zip(groups, observed, strict=True):
        if not seen.all() and not is_footprint(seen):
            Inpainter(seen).fill(group)
    return maps, observed


def standard_mask(values: Any, source: str) -> np.ndarray:
    """A mask (cell) as weights from 0 to 1; missing pixels are 0."""
    values = np.asanyarray(values)
    if values.ndim != 1:
        raise InputError(f"{source}: a mask is one HEALPix map, not an array of shape {values.shape}")
    checked_nside(values.size, source)
    weights = np.nan_to_num(with_nan_for_missing(values), copy=False)
    # Smoothed masks ring a little beyond their range.
    if weights.min() < -0.05 or not 0 < weights.max() <= 1.05:
        raise InputError(
            f"{source}: a mask runs from 0 (left out) to 1 (kept) and keeps some sky; "
            f"this one runs from {weights.min():g} to {weights.max():g}"
        )
    return np.clip(weights, 0, 1, out=weights)

"""Bins in ℓ."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class Band(NamedTuple):
    """Multipoles that share their channels and constraints."""

    number: int | None  # a needlet band's
    first: int
    last: int

    def __str__(self) -> str:
        return f"band {f'{self.number} ' * (self.number is not None)}(ℓ = {self.first} to {self.last})"


def bin_edges(lmax: int, least_modes: int, relative_width: float) -> np.ndarray:
    """Edges from ℓ = 2 to `lmax` + 1, of bins that hold `least_modes` and are at least `relative_width` wide.

    >>> bin_edges(100, 1000, 0.3)
    array([  2,  32,  45,  59,  77, 101])
    """
    edges = [2]
    while edges[-1] <= lmax:
        edges.append(math.ceil(max(math.sqrt(edges[-1] ** 2 + least_modes), edges[-1] * (1 + relative_width))))
    if len(edges) > 2 and lmax + 1 - edges[-2] < (edges[-1] - edges[-2]) / 2:
        del edges[-2]
    return np.array([*edges[:-1], lmax + 1])


def binned(spectra: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean of (..., ell) in each bin, with every mode counting alike."""
    modes = 2 * np.arange(edges[-1]) + 1
    return np.add.reduceat(spectra[..., : edges[-1]] * modes, edges[:-1], axis=-1) / np.add.reduceat(modes, edges[:-1])

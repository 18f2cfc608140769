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


def bin_centres(edges: np.ndarray) -> np.ndarray:
    """The mean multipole of each bin's modes."""
    return binned(np.arange(edges[-1]), edges)


def bin_middles(edges: np.ndarray) -> np.ndarray:
    """Halfway between each bin's first and last multipoles."""
    return (edges[:-1] + edges[1:] - 1) / 2


def bin_limits(dim: str, edges: np.ndarray) -> dict[str, tuple[str, np.ndarray]]:
    """Each bin's first and last multipoles, as coordinates along `dim`."""
    return {"ell_min": (dim, edges[:-1]), "ell_max": (dim, edges[1:] - 1)}


def interpolated(values: np.ndarray, centres: np.ndarray, lmax: int) -> np.ndarray:
    """Values (..., bin) at every multipole: linear between the bins' centres, and level beyond them.

    >>> interpolated(np.array([[0, 4]]), np.array([1, 3]), 4)
    array([[0., 0., 2., 4., 4.]])
    """
    return np.apply_along_axis(lambda row: np.interp(np.arange(lmax + 1), centres, row), -1, values)

"""The Gaussian fields from which foregrounds are made. A finer sky has the same large scales as a coarser one."""

from __future__ import annotations

import numpy as np

from cubesep.sky.random import stream
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import synthesize

_ELL = np.arange(2 * 8192 + 1)


def gaussian_field(seed: int, label: str, nside: int, spectrum: np.ndarray, rows: int = 1) -> np.ndarray:
    """Maps (row, cell) with that C_ℓ for 2 ≤ ℓ ≤ 2 Nside. Two rows are Q and U."""
    lmax = 2 * nside
    white = np.array([white_alm(stream(seed, label, row), lmax) for row in range(rows)])
    return synthesize(filtered(white, np.sqrt(spectrum[: lmax + 1]) * (_ELL[: lmax + 1] >= 2)), nside)


def _unit_spectrum(slope: float) -> np.ndarray:
    """C_ℓ ∝ (ℓ + 3)^slope, with unit variance over all scales."""
    spectrum = (_ELL + 3.0) ** slope
    return spectrum * 4 * np.pi / ((2 * _ELL + 1) @ spectrum - spectrum[0] - 3 * spectrum[1])


def unit_field(seed: int, label: str, nside: int, slope: float, rows: int = 1) -> np.ndarray:
    return gaussian_field(seed, label, nside, _unit_spectrum(slope), rows)

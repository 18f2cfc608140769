"""Emission laws, as Rayleigh-Jeans temperature relative to a reference frequency. Frequencies are in GHz."""

from __future__ import annotations

import numpy as np

from cubesep.instrument.units import KELVIN_PER_GHZ


def power_law(freq: float, reference: float, index: np.ndarray | float) -> np.ndarray:
    return np.exp(np.float32(np.log(freq / reference)) * index)


def greybody(freq: float, reference: float, index: np.ndarray | float, temperature: float) -> np.ndarray:
    occupation = np.expm1(KELVIN_PER_GHZ * reference / temperature) / np.expm1(KELVIN_PER_GHZ * freq / temperature)
    return power_law(freq, reference, index + 1) * np.float32(occupation)

"""Emission laws, as Rayleigh-Jeans temperature. Frequencies are in GHz; parameters may be maps."""

from __future__ import annotations

import math

import numpy as np

from cubesep.instrument.units import KELVIN_PER_GHZ, T_CMB, rj_per_cmb

Parameter = np.ndarray | float

CO_LINES_GHZ = (115.271, 230.538, 345.796)


def power_law(freq: float, reference: float, index: Parameter) -> np.ndarray:
    """Relative to `reference`, like the next three."""
    return np.exp(math.log(freq / reference) * index)


def greybody(freq: float, reference: float, index: Parameter, temperature: Parameter) -> np.ndarray:
    occupation = np.expm1(KELVIN_PER_GHZ * reference / temperature) / np.expm1(KELVIN_PER_GHZ * freq / temperature)
    return power_law(freq, reference, index + 1) * occupation


def free_free(freq: float, reference: float, electron_kelvin: Parameter) -> np.ndarray:
    """Optically thin, with Draine's approximation of the Gaunt factor."""

    def gaunt(nu: float) -> np.ndarray:
        return np.log(np.exp(5.960 - math.sqrt(3) / math.pi * np.log(nu * (electron_kelvin / 1e4) ** -1.5)) + math.e)

    return (reference / freq) ** 2 * gaunt(freq) / gaunt(reference)


def spinning_dust(freq: float, reference: float, peak: Parameter, width: float) -> np.ndarray:
    """A flux density that is log-normal in frequency."""
    return (reference / freq) ** 2 * np.exp((np.log(reference / peak) ** 2 - np.log(freq / peak) ** 2) / (2 * width**2))


def thermal_sz(freq: float) -> float:
    """µK_RJ per unit of Compton y."""
    x = freq * KELVIN_PER_GHZ / T_CMB
    return float(1e6 * T_CMB * (x / math.tanh(x / 2) - 4) * rj_per_cmb(freq))

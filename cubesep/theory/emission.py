"""Emission laws, as Rayleigh-Jeans temperature. Frequencies are in GHz; parameters may be maps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.units import KELVIN_PER_GHZ, T_CMB, rj_per_cmb

Parameter = np.ndarray | float
Law = Callable[[float], Any]  # µK_RJ per unit of amplitude, at a frequency in GHz

CO_LINES_GHZ = (115.271, 230.538, 345.796)
CO_RATIOS = (1.0, 0.595, 0.297)
HCN_GHZ = 88.632
_BAND_NODES = 16
_KM_PER_S = 299792.458


def through_band(law: Law, bandpass: Bandpass) -> Any:
    """µK_CMB per unit of amplitude."""
    band = bandpass.coarsened(_BAND_NODES)
    weights = band.weight / bandpass.rj_per_cmb()
    return sum(weight * law(freq) for freq, weight in zip(band.freq_ghz.tolist(), weights.tolist(), strict=True))


def line_through_band(freq_ghz: float, bandpass: Bandpass) -> float:
    """µK_CMB per K_RJ km/s."""
    return 1e6 * freq_ghz / _KM_PER_S * bandpass.response_per_ghz(freq_ghz) / bandpass.rj_per_cmb()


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


def mu_distortion(freq: float) -> float:
    """µK_RJ per unit of the chemical potential µ, at a fixed number of photons."""
    return float(1e6 * T_CMB * (1 / 2.1923 - T_CMB / (freq * KELVIN_PER_GHZ)) * rj_per_cmb(freq))


def thermal_sz(freq: float) -> float:
    """µK_RJ per unit of Compton y."""
    x = freq * KELVIN_PER_GHZ / T_CMB
    return float(1e6 * T_CMB * (x / math.tanh(x / 2) - 4) * rj_per_cmb(freq))

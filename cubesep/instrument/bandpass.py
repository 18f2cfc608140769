"""A channel's response to frequency."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from cubesep.errors import InputError
from cubesep.instrument.units import MJYSR_PER_KELVIN_GHZ2, rj_per_cmb

Convention = Literal["intensity", "rj"]

# Far wings of a measured table are noise, and rising spectra would amplify them.
_FAINTEST_TRANSMISSION = 1e-7
_TYPICAL_BANDWIDTH = 0.33


@dataclass(frozen=True, eq=False)
class Bandpass:
    """A map in K_RJ is `weight @ T_RJ(freq_ghz)`; the weights sum to one."""

    freq_ghz: np.ndarray
    weight: np.ndarray

    @classmethod
    def single(cls, freq_ghz: float) -> Self:
        return cls(np.array([freq_ghz]), np.ones(1))

    @classmethod
    def from_transmission(cls, freq_ghz: np.ndarray, transmission: np.ndarray, convention: Convention) -> Self:
        """From a table whose transmission multiplies intensity (HFI) or Rayleigh-Jeans temperature (LFI, WMAP)."""
        order = np.argsort(freq_ghz)
        freq, response = np.asarray(freq_ghz, float)[order], np.asarray(transmission, float)[order]
        if freq.size < 2 or freq[0] < 0 or not np.isfinite(freq + response).all() or response.max() <= 0:
            raise InputError("a bandpass needs two or more finite rows of frequency and linear transmission (not dB)")
        weight = response * _widths(freq) * (freq**2 if convention == "intensity" else 1)
        kept = (freq > 0) & (response > _FAINTEST_TRANSMISSION * response.max())
        return cls(freq[kept], weight[kept] / weight[kept].sum())

    @classmethod
    def top_hat(cls, freq_ghz: float, bandwidth: float) -> Self:
        """Flat in Rayleigh-Jeans temperature, over a fraction `bandwidth` of the frequency."""
        return cls.from_transmission(freq_ghz * (1 + bandwidth * np.linspace(-0.5, 0.5, 65)), np.ones(65), "rj")

    def response_per_ghz(self, freq_ghz: float) -> float:
        """The weight per GHz at a spectral line. A single frequency sees the lines of a typical band around it."""
        band = self if self.weight.size > 1 else self.top_hat(self.centre_ghz, _TYPICAL_BANDWIDTH)
        return float(np.interp(freq_ghz, band.freq_ghz, band.weight / _widths(band.freq_ghz), left=0, right=0))

    @property
    def centre_ghz(self) -> float:
        return float(self.weight @ self.freq_ghz)

    def rj_per_cmb(self) -> float:
        return float(self.weight @ rj_per_cmb(self.freq_ghz))

    def mjysr_per_kcmb(self, reference_ghz: float) -> float:
        """For intensity quoted at `reference_ghz` for a source with constant νI_ν, as HFI's is."""
        rj_per_mjysr = self.weight @ (reference_ghz / self.freq_ghz**3) / MJYSR_PER_KELVIN_GHZ2
        return float(self.rj_per_cmb() / rj_per_mjysr)

    def coarsened(self, nodes: int) -> Bandpass:
        """The same band as at most `nodes` frequencies of about equal weight, for smooth laws."""
        if self.weight.size <= nodes:
            return self
        group = np.minimum(((np.cumsum(self.weight) - self.weight / 2) * nodes).astype(int), nodes - 1)
        weight, moment = np.bincount(group, self.weight), np.bincount(group, self.weight * self.freq_ghz)
        return Bandpass(moment[weight > 0] / weight[weight > 0], weight[weight > 0])


def _widths(freq: np.ndarray) -> np.ndarray:
    """The trapezoid rule's interval for each frequency."""
    return np.diff(np.r_[freq[0], (freq[1:] + freq[:-1]) / 2, freq[-1]])

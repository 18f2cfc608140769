"""Polarized dust and synchrotron: log-normal clouds on a Galactic disc, with spectral indices that vary."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cubesep.instrument.bandpass import Bandpass
from cubesep.sky.random import stream
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import pixel_angles, synthesize
from cubesep.theory.emission import greybody, power_law

DUST_GHZ, DUST_INDEX, DUST_KELVIN = 353.0, 1.55, 19.6
SYNCHROTRON_GHZ, SYNCHROTRON_INDEX = 30.0, -3.1
_BAND_NODES = 16


@dataclass(frozen=True, eq=False)
class Foregrounds:
    """I, Q, U in µK_RJ at the reference frequencies, and maps of the spectral indices."""

    dust: np.ndarray
    dust_index: np.ndarray
    synchrotron: np.ndarray
    synchrotron_index: np.ndarray

    def seen_through(self, bandpass: Bandpass) -> np.ndarray:
        """I, Q, U in µK_CMB, before any beam."""
        band = bandpass.coarsened(_BAND_NODES)
        dust_law, synchrotron_law = np.zeros((2, self.dust_index.size), np.float32)
        for freq, weight in zip(band.freq_ghz, band.weight / bandpass.rj_per_cmb(), strict=True):
            dust_law += weight * greybody(freq, DUST_GHZ, self.dust_index, DUST_KELVIN)
            synchrotron_law += weight * power_law(freq, SYNCHROTRON_GHZ, self.synchrotron_index)
        return self.dust * dust_law + self.synchrotron * synchrotron_law


def draw_foregrounds(seed: int, nside: int, index_scatter: float) -> Foregrounds:
    def field(label: str, slope: float, rows: int = 1) -> np.ndarray:
        """A Gaussian field of unit variance with C_ℓ ∝ (ℓ + 3)^slope; two rows give Q and U."""
        ell = np.arange(2 * nside + 1)
        spectrum = np.where(ell >= 2, (ell + 3.0) ** slope, 0.0)
        spectrum *= 4 * np.pi / ((2 * ell + 1) @ spectrum)
        white = np.array([white_alm(stream(seed, label, row), 2 * nside) for row in range(rows)])
        return synthesize(filtered(white, np.sqrt(spectrum)), nside)

    def component(profile: np.ndarray, clouds: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        intensity = (profile * np.exp(clouds)).astype(np.float32)
        return np.concatenate([intensity, intensity * fraction])

    theta, phi = pixel_angles(nside)
    height = np.abs(np.cos(theta))
    inner_galaxy = np.exp(2 * (np.cos(phi) - 1))
    dust_profile = 15 / np.hypot(height, 0.06) ** 1.6 + 4000 * inner_galaxy * np.exp(-height / 0.03)
    synchrotron_profile = 30 / np.hypot(height, 0.2) ** 0.8 + 1500 * inner_galaxy * np.exp(-height / 0.05)
    # Long lines of sight through the disc average the field's direction away.
    coherence = (0.25 + 0.75 * np.tanh(height / 0.15)).astype(np.float32)
    clouds, magnetic = field("dust", -2.6), field("dust angle", -2.5, 2)
    synchrotron_clouds = 0.4 * clouds + 0.9 * field("synchrotron", -3.0)
    synchrotron_magnetic = 0.4 * magnetic + 0.9 * field("synchrotron angle", -3.0, 2)
    return Foregrounds(
        dust=component(dust_profile, 0.6 * clouds, 0.06 * coherence * magnetic),
        dust_index=DUST_INDEX + index_scatter * field("dust index", -3.0)[0],
        synchrotron=component(synchrotron_profile, 0.35 * synchrotron_clouds, 0.17 * coherence * synchrotron_magnetic),
        synchrotron_index=SYNCHROTRON_INDEX + index_scatter * field("synchrotron index", -3.0)[0],
    )

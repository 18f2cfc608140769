"""White noise that is deeper toward the ecliptic poles, with splits that average to the full map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cubesep.errors import InputError
from cubesep.instrument.channel import Channel
from cubesep.sky.random import stream
from cubesep.sphere.healpix import npix_of, pixel_angles, pixel_arcmin

_ECLIPTIC_POLE = (math.radians(90 - 29.81), math.radians(96.38))  # Galactic colatitude and longitude


@lru_cache(maxsize=4)
def depth_pattern(nside: int) -> np.ndarray:
    """The noise rms of each pixel, relative to the rms over the sky."""
    theta, phi = pixel_angles(nside)
    pole_theta, pole_phi = _ECLIPTIC_POLE
    sin_latitude = np.cos(theta) * math.cos(pole_theta) + np.sin(theta) * math.sin(pole_theta) * np.cos(phi - pole_phi)
    variance = np.sqrt(1.02 - sin_latitude**2)  # scans along meridians crowd together at the poles
    return np.sqrt(variance / variance.mean()).astype(np.float32)


def stokes_depths(channel: Channel, stokes: int) -> list[float]:
    """µK arcmin in I, or in I, Q and U."""
    if channel.depth_uk_arcmin is None:
        raise InputError(f"channel {channel.name} has no noise level to simulate: give depth_uk_arcmin")
    polarization = channel.pol_depth_uk_arcmin or math.sqrt(2) * channel.depth_uk_arcmin
    return [channel.depth_uk_arcmin, polarization, polarization][:stokes]


def draw_noise(
    seed: int, index: int | str, channel: Channel, nside: int, stokes: int, splits: Sequence[str]
) -> np.ndarray:
    """Noise maps (split, stokes, cell) in µK. The halves of a pair are the full map plus and minus a second draw."""

    def white(label: str) -> np.ndarray:
        return stream(seed, "noise", channel.name, label, index).standard_normal((stokes, npix_of(nside)), np.float32)

    full = white("full")
    noise = np.empty((len(splits), *full.shape), np.float32)
    for row, split in enumerate(splits):
        noise[row] = full if split == "full" else full + {"1": 1, "2": -1}[split[-1]] * white(split[:-1])
    noise *= (np.array(stokes_depths(channel, stokes))[:, None] / pixel_arcmin(nside)).astype(np.float32)
    noise *= depth_pattern(nside)
    return noise

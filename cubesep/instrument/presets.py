"""Published instruments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cubesep.errors import unknown_name
from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.channel import Channel


def _channel(name: str, freq: float, fwhm: float, nside: int, depth: float, pol_depth: float | None) -> Channel:
    noise: dict[str, Any] = {"depth_uk_arcmin": depth, "pol_depth_uk_arcmin": pol_depth}
    return Channel(name, freq, fwhm, nside=nside, polarized=pol_depth is not None, **noise)


def _flat_band(low_ghz: float, high_ghz: float) -> Bandpass:
    """Flat in intensity, as three Gauss points."""
    position, weight = np.polynomial.legendre.leggauss(3)
    freq = (low_ghz + high_ghz + position * (high_ghz - low_ghz)) / 2
    return Bandpass(freq, weight * freq**2 / (weight @ freq**2))


# GHz, FWHM, depth in Q or U. Telescopes that share a band are combined, with the narrower beam.
_LITEBIRD = (
    (40, 70.5, 37.42), (50, 58.5, 33.46), (60, 51.1, 21.31), (68, 41.6, 16.87), (78, 36.9, 12.07),
    (89, 33.0, 11.30), (100, 30.2, 6.56), (119, 26.3, 4.58), (140, 23.7, 4.79), (166, 28.9, 5.57),
    (195, 28.0, 5.85), (235, 24.7, 10.79), (280, 22.5, 13.80), (337, 20.9, 21.95), (402, 17.9, 47.45),
)  # fmt: skip
# The small-aperture telescopes at baseline depth: GHz, FWHM, depth in I, and the optimistic 1/f knee and slope.
_SIMONS = (
    (27, 91, 35, 15, -2.4), (39, 63, 21, 15, -2.4), (93, 30, 2.6, 25, -2.5),
    (145, 17, 3.3, 25, -3.0), (225, 11, 6.3, 35, -3.0), (280, 9, 16, 40, -3.0),
)  # fmt: skip

# Name, GHz, FWHM in arcmin, Nside, approximate full-mission depth in µK_CMB arcmin for I and for Q or U.
# Planck's widths are the effective ones of its instrument model. Its two top channels come in MJy/sr, and their
# bands are too wide for a single-frequency conversion, so they get flat bands that convert as the real ones do.
PRESETS: dict[str, tuple[Channel, ...]] = {
    "planck2015": (
        _channel("030", 28.4, 32.29, 1024, 150, 210),
        _channel("044", 44.1, 27.00, 1024, 162, 240),
        _channel("070", 70.4, 13.21, 1024, 210, 300),
        _channel("100", 100.0, 9.68, 2048, 77, 118),
        _channel("143", 143.0, 7.30, 2048, 33, 70),
        _channel("217", 217.0, 5.02, 2048, 47, 105),
        _channel("353", 353.0, 4.94, 2048, 154, 439),
        _channel("545", 545.0, 4.83, 2048, 810, None).changed(bandpass=_flat_band(469.59, 640.8)),
        _channel("857", 857.0, 4.64, 2048, 19000, None).changed(bandpass=_flat_band(718.97, 989.8)),
    ),
    "wmap9": (
        _channel("K", 22.8, 52.8, 512, 300, 425),
        _channel("Ka", 33.0, 39.6, 512, 310, 440),
        _channel("Q", 40.7, 30.6, 512, 290, 410),
        _channel("V", 60.8, 21.0, 512, 350, 495),
        _channel("W", 93.5, 13.2, 512, 420, 595),
    ),
    "litebird": tuple(
        _channel(f"{freq:03d}", freq, fwhm, 512, round(pol_depth / math.sqrt(2), 2), pol_depth)
        for freq, fwhm, pol_depth in _LITEBIRD
    ),
    "simons_observatory": tuple(
        _channel(f"{freq:03d}", freq, fwhm, 512, depth, round(depth * math.sqrt(2), 2)).changed(
            ell_knee=knee, knee_slope=slope
        )
        for freq, fwhm, depth, knee, slope in _SIMONS
    ),
}


def preset(name: str) -> dict[str, Channel]:
    """The channels of a published instrument, by name.

    >>> list(preset("wmap9"))
    ['K', 'Ka', 'Q', 'V', 'W']
    """
    if name not in PRESETS:
        raise unknown_name("instrument", name, PRESETS)
    return {channel.name: channel for channel in PRESETS[name]}


def as_channels(channels: str | Iterable[Channel] | Mapping[str, Channel]) -> dict[str, Channel]:
    """Channels by name, from a preset's name or from the channels themselves."""
    if isinstance(channels, str):
        return preset(channels)
    return {channel.name: channel for channel in (channels.values() if isinstance(channels, Mapping) else channels)}

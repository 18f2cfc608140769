"""Instrument noise: a depth that varies over the sky, a spectrum, and splits that average to the full map."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cubesep.errors import InputError
from cubesep.sky.random import stream
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import npix_of, nside_of, pixel_angles, pixel_arcmin, synthesize
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import ratio

# Colatitude and longitude in degrees, in each frame.
_ECLIPTIC_POLE = {"galactic": (60.19, 96.38), "equatorial": (23.44, 270.0), "ecliptic": (0.0, 0.0)}


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """Noise is `rms` times an isotropic field whose power is `shape` times that of unit white noise."""

    nside: int
    rms: np.ndarray  # µK per pixel: (stokes, cell), or (stokes, 1) for the scan pattern
    shape: np.ndarray | None = None  # (field, ell); the last value holds beyond
    qu_correlation: np.ndarray | None = None
    frame: str = "galactic"

    def draw(self, seed: int, channel: str, index: int | str, split: str) -> np.ndarray:
        """Maps (stokes, cell). The halves of a pair are the full map plus and minus a second draw."""
        noise = self._isotropic(stream(seed, "noise", channel, "full", index))
        if split != "full":
            noise += {"1": 1, "2": -1}[split[-1]] * self._isotropic(stream(seed, "noise", channel, split[:-1], index))
        if self.qu_correlation is not None:
            noise[2] = self.qu_correlation * noise[1] + np.sqrt(1 - self.qu_correlation**2) * noise[2]
        for row, rms in zip(noise, self.rms, strict=True):
            row *= rms if rms.size > 1 else rms * scan_pattern(self.nside, self.frame)
        return noise

    def _isotropic(self, rng: np.random.Generator) -> np.ndarray:
        streams = rng.spawn(2 * len(self.rms))  # two per row, so that I is the same with or without Q and U
        noise = np.empty((len(self.rms), npix_of(self.nside)), np.float32)
        for row, own in zip(noise, streams[::2], strict=True):
            own.standard_normal(dtype=np.float32, out=row)
        if self.shape is None:
            return noise
        # White pixels give the floor, which no band-limited field could; harmonics add the rest.
        floor = self.shape[:, 2:].min(axis=1, keepdims=True)
        floor[1:] = floor[1:].min(initial=np.inf)
        excess = np.sqrt(np.maximum(self.shape - floor, 0) * 4 * np.pi / npix_of(self.nside))
        white = np.array([white_alm(own, excess.shape[1] - 1) for own in streams[1::2]])
        return noise * np.sqrt(floor, dtype=np.float32) + synthesize(filtered(white, excess), self.nside)


@lru_cache(maxsize=4)
def scan_pattern(nside: int, frame: str) -> np.ndarray:
    """The noise rms of each pixel, relative to the rms over the sky."""
    theta, phi = pixel_angles(nside)
    pole_theta, pole_phi = np.radians(_ECLIPTIC_POLE[frame])
    sin_latitude = np.cos(theta) * math.cos(pole_theta) + np.sin(theta) * math.sin(pole_theta) * np.cos(phi - pole_phi)
    variance = np.sqrt(1.02 - sin_latitude**2)  # scans along meridians crowd together at the poles
    return np.sqrt(variance / variance.mean()).astype(np.float32)


def knee_shape(ell_knee: float, slope: float, nside: int, fields: int) -> np.ndarray | None:
    """1 + (ℓ / ℓ_knee)^slope, for 1/f noise."""
    if not ell_knee:
        return None
    ell = np.arange(3 * nside)
    return np.tile(np.where(ell >= 2, 1 + (np.maximum(ell, 1) / ell_knee) ** slope, 0), (fields, 1))


def from_depths(
    depth: float, pol_depth: float | None, nside: int, stokes: int, shape: np.ndarray | None, frame: str
) -> NoiseModel:
    """Depths are in µK arcmin, as an rms over the sky."""
    polarization = math.sqrt(2) * depth if pol_depth is None else pol_depth
    depths = np.array([depth, polarization, polarization], np.float32)[:stokes, None]
    return NoiseModel(nside, depths / pixel_arcmin(nside), shape, frame=frame)


def from_variance(variance: np.ndarray, nside: int, stokes: int, shape: np.ndarray | None) -> NoiseModel:
    """From µK² per pixel, at any Nside: II; or II, QQ, UU; or II, IQ, IU, QQ, QU, UU. IQ and IU are neglected."""
    diagonal = variance[{1: [0, 0, 0], 3: [0, 1, 2], 6: [0, 3, 5]}[len(variance)]]
    diagonal[1:] *= 2 if len(variance) == 1 else 1
    known = np.isfinite(diagonal) & (diagonal >= 0)
    if (known.sum(axis=1) <= (diagonal < 0).sum(axis=1)).any():
        raise InputError("a variance map is missing, or negative over most of the sky: check its column")
    typical = [np.median(row[good]) for row, good in zip(diagonal, known, strict=True)]
    diagonal = pixel_means(np.where(known, diagonal, np.array(typical)[:, None]), nside)
    correlation = None
    if len(variance) == 6 and stokes == 3:
        covariance = pixel_means(np.nan_to_num(variance[4]), nside)
        correlation = ratio(covariance, np.sqrt(diagonal[1] * diagonal[2])).clip(-1, 1).astype(np.float32)
    per_pixel = (nside / nside_of(variance.shape[1])) ** 2
    return NoiseModel(nside, np.sqrt(diagonal[:stokes] * per_pixel), shape, correlation)

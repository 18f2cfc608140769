"""Noise models measured from real maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubesep.instrument.unshared_noise import unshared_spectra
from cubesep.sky.noise import NoiseModel, from_variance
from cubesep.sphere.alm import power_spectrum
from cubesep.sphere.bins import bin_edges, binned
from cubesep.sphere.footprint import over_own_footprint
from cubesep.sphere.healpix import analyse, npix_of, nside_of
from cubesep.sphere.resample import pixel_means, resample
from cubesep.sphere.windows import gaussian_beam, ratio

_MODES_PER_BIN = 400


def from_half_difference(difference: np.ndarray, variance: np.ndarray | None) -> NoiseModel:
    """The spectrum of a half-difference, on the pattern of the variance maps or else on its own smoothed square."""
    difference, squares, shares = over_own_footprint(difference)
    nside, stokes = nside_of(difference.shape[1]), len(difference)
    if variance is None:
        coarse = max(2, min(nside // 8, 32))
        squares = np.array([group.mean(axis=0) for group in (squares[:1], squares[1:]) if group.size])
        beam = gaussian_beam(2 * 3520 / coarse, 2 * coarse)[:1]
        smooth = resample(pixel_means(squares, 2 * coarse)[:, None], beam, nside)[:, 0]
        variance = np.maximum(smooth, 0.05 * smooth.mean(axis=1, keepdims=True))[[0, -1, -1]]
    pattern = from_variance(variance, nside, stokes, None)
    lmax = 5 * nside // 2
    power = power_spectrum(analyse(ratio(difference, pattern.rms), lmax)) * npix_of(nside) / (4 * np.pi * shares)
    edges = bin_edges(lmax, _MODES_PER_BIN, 0.08)
    centres = binned(np.arange(lmax + 1), edges)
    shape = [np.exp(np.interp(np.arange(lmax + 1), centres, np.log(row + 1e-30))) for row in binned(power, edges)]
    return NoiseModel(nside, pattern.rms, np.array(shape) * (np.arange(lmax + 1) >= 2), pattern.qu_correlation)


def from_channels(maps: Sequence[np.ndarray], transfers: Sequence[np.ndarray]) -> list[NoiseModel]:
    """Uniform noise, for channels in order of frequency that have no splits."""
    return [
        NoiseModel(nside_of(one.shape[1]), np.ones(one.shape, np.float32), spectrum * one.shape[1] / (4 * np.pi))
        for one, spectrum in zip(maps, unshared_spectra(maps, transfers), strict=True)
    ]

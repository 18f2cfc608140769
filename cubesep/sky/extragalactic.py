"""The infrared background, galaxy clusters and point sources, which trace one large-scale structure."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from cubesep.instrument.units import MJYSR_PER_KELVIN_GHZ2, T_CMB, rj_per_cmb
from cubesep.sky.emitters import Diffuse, Emitter, Harmonic, SkyModel, Sources
from cubesep.sky.fields import gaussian_field
from cubesep.sky.random import stream
from cubesep.sphere.alm import add_filtered, alm_size
from cubesep.sphere.healpix import ring_base
from cubesep.sphere.points import point_harmonics
from cubesep.theory import emission

_ARCMIN = math.radians(1 / 60)
_STRUCTURE_NSIDE = 64  # catalogues are drawn at this resolution, so that they are the same at any other

# The infrared background is three shells in redshift, which is why its frequencies are not fully correlated.
_CIB_GHZ, _CIB_INDEX, _CIB_KELVINS = 217.0, 1.5, (15.4, 11.9, 9.2)
_CIB_MEAN_UK_RJ = 22.0
_CIB_CL_500 = 5e-4  # µK_CMB² at 217 GHz


def _structure(seed: int, shell: int, nside: int) -> np.ndarray:
    """One shell's density, over its mean."""
    ell = np.arange(2 * nside + 1)
    spectrum = _CIB_CL_500 * float(rj_per_cmb(_CIB_GHZ)) ** 2 * (np.hypot(ell, 50) / 500) ** -1.2
    return np.exp(gaussian_field(seed, f"structure {shell}", nside, len(_CIB_KELVINS) * spectrum / _CIB_MEAN_UK_RJ**2))


def infrared_background(model: SkyModel) -> list[Emitter]:
    return [
        Diffuse(
            _CIB_MEAN_UK_RJ / len(_CIB_KELVINS) * _structure(model.seed, shell, model.nside),
            partial(emission.greybody, reference=_CIB_GHZ, index=_CIB_INDEX, temperature=kelvin),
        )
        for shell, kelvin in enumerate(_CIB_KELVINS)
    ]


def _positions(seed: int, rng: np.random.Generator, count: int, bias: float) -> np.ndarray:
    """Points (source, [θ, φ]) whose density follows the nearest shell's, to the power `bias`."""
    angles = np.stack([np.arccos(rng.uniform(-1, 1, 8 * count)), rng.uniform(0, 2 * np.pi, 8 * count)], axis=1)
    density = _structure(seed, 0, _STRUCTURE_NSIDE)[0, ring_base(_STRUCTURE_NSIDE).ang2pix(angles)] ** bias
    return angles[np.argsort(rng.exponential(size=8 * count) / density)[:count]]


def _power_law_counts(rng: np.random.Generator, count: int, least: float, most: float, slope: float) -> np.ndarray:
    """Values with N(> S) ∝ S^−slope."""
    return least * rng.uniform((least / most) ** slope, 1, count) ** (-1 / slope)


def _clusters(model: SkyModel, *, kinetic: bool) -> np.ndarray:
    """Harmonics of Compton y; or of y times each cluster's velocity, in units of the rms."""
    rng, count, lmax = stream(model.seed, "clusters"), 20_000, 3 * model.nside - 1
    angles, integrated_y = _positions(model.seed, rng, count, 3), _power_law_counts(rng, count, 3e-4, 0.2, 1.5)
    size_class = np.rint(np.log2(2 * (integrated_y / 1e-3) ** 0.4))  # the core radius in arcminutes, as a power of two
    integrals = integrated_y * _ARCMIN**2 * (rng.normal(size=count) if kinetic else 1)
    alm = np.zeros(alm_size(lmax), np.complex64)
    for size in np.unique(size_class):
        points = point_harmonics(angles[size_class == size], integrals[None, size_class == size], lmax)[0]
        add_filtered(alm, points, np.exp(-np.arange(lmax + 1) * 2**size * _ARCMIN))  # a profile (1 + θ²/θc²)^−3/2
    return alm


def thermal_sz(model: SkyModel) -> list[Emitter]:
    return [Harmonic(_clusters(model, kinetic=False), emission.thermal_sz)]


def kinetic_sz(model: SkyModel) -> list[Emitter]:
    # ΔT / T = y (v / c) / (kT / mc²): a tenth of y, for 300 km/s and 5 keV.
    return [Harmonic(_clusters(model, kinetic=True) * (0.1e6 * T_CMB), rj_per_cmb)]


def _sources(
    rng: np.random.Generator, angles: np.ndarray, jansky: np.ndarray, freq: float, fraction: float, law: partial
) -> Sources:
    stokes = np.concatenate([np.ones((1, jansky.size)), rng.normal(0, fraction / math.sqrt(2), (2, jansky.size))])
    return Sources(angles, stokes * jansky / (MJYSR_PER_KELVIN_GHZ2 * freq**2), law)


def radio_sources(model: SkyModel) -> list[Emitter]:
    """Blazars: some 400 above 1 Jy at 30 GHz, with flat spectra that steepen above 70 GHz."""
    rng, count = stream(model.seed, "radio sources"), 27_000
    angles, jansky = _positions(model.seed, rng, count, 1), _power_law_counts(rng, count, 0.03, 30, 1.2)
    law = partial(_steepening, rng.normal(-2.3, 0.25, count), rng.uniform(-0.7, -0.1, count))
    return [_sources(rng, angles, jansky, 30, 0.035, law)]


def _steepening(index: np.ndarray, change: np.ndarray, freq: float) -> np.ndarray:
    return emission.power_law(freq, 30, index) * emission.power_law(max(freq, 70), 70, change)


def infrared_sources(model: SkyModel) -> list[Emitter]:
    """Nearby dusty galaxies: some 3,000 above 1 Jy at 857 GHz."""
    rng, count = stream(model.seed, "infrared sources"), 33_000
    angles, jansky = _positions(model.seed, rng, count, 2), _power_law_counts(rng, count, 0.2, 300, 1.5)
    law = partial(
        emission.greybody, reference=857, index=rng.normal(1.6, 0.2, count), temperature=rng.uniform(17, 30, count)
    )
    return [_sources(rng, angles, jansky, 857, 0.01, law)]

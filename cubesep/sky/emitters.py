"""What every foreground is to an instrument: something that a bandpass turns into maps or harmonics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cubesep.instrument.bandpass import Bandpass
from cubesep.sphere.alm import add_filtered, alm_size, filtered
from cubesep.sphere.healpix import analyse, nside_of
from cubesep.sphere.points import point_harmonics
from cubesep.theory.emission import Law, line_through_band, through_band


class SkyModel(NamedTuple):
    """What decides the foregrounds, apart from a user's templates."""

    seed: int
    nside: int
    index_scatter: float
    single_greybody: bool


@dataclass(frozen=True, eq=False)
class Diffuse:
    """Maps (stokes, cell) times a law, which may vary over the sky."""

    amplitude: np.ndarray
    law: Law

    def maps(self, band: Bandpass, stokes: int) -> np.ndarray:
        return (self.amplitude * through_band(self.law, band))[:stokes]


@dataclass(frozen=True, eq=False)
class Line:
    """A spectral line, with its intensity (1, cell) in K_RJ km/s."""

    intensity: np.ndarray
    freq_ghz: float

    def maps(self, band: Bandpass, stokes: int) -> np.ndarray:
        return self.intensity * line_through_band(self.freq_ghz, band)


@dataclass(frozen=True, eq=False)
class Harmonic:
    """Temperature harmonics times a law that is the same everywhere."""

    alm: np.ndarray
    law: Law


@dataclass(frozen=True, eq=False)
class Sources:
    """Points at (source, [θ, φ]), with amplitudes (stokes, source) and a law for each that gives µK_RJ sr."""

    angles: np.ndarray
    amplitude: np.ndarray
    law: Law


Emitter = Diffuse | Line | Harmonic | Sources


def observe(components: Iterable[Sequence[Emitter]], band: Bandpass, transfer: np.ndarray) -> np.ndarray:
    """Harmonics (field, lm) in µK_CMB of the sum of components, through a band and a transfer function."""
    fields, lmax = len(transfer), transfer.shape[1] - 1
    emitters = [emitter for component in components for emitter in component]
    parts = [one.alm[None] * float(through_band(one.law, band)) for one in emitters if isinstance(one, Harmonic)]
    if sources := [one for one in emitters if isinstance(one, Sources)]:
        integrals = np.concatenate([one.amplitude[:fields] * through_band(one.law, band) for one in sources], axis=1)
        parts.append(point_harmonics(np.concatenate([one.angles for one in sources]), integrals, lmax))
    if diffuse := [one for one in emitters if isinstance(one, Diffuse | Line)]:
        parts.append(_diffuse_harmonics(diffuse, band, fields))
    alm = np.zeros((fields, alm_size(lmax)), np.complex64)
    for part in parts:
        for total, field, window in zip(alm, part, transfer, strict=False):
            add_filtered(total, field, window)
    return alm


def _diffuse_harmonics(emitters: Sequence[Diffuse | Line], band: Bandpass, fields: int) -> np.ndarray:
    """They fade out between 1.5 and 2.5 Nside. A sharp end would make the bright plane ring over the whole sky."""
    total = None
    for maps in (emitter.maps(band, fields) for emitter in emitters):
        total = np.zeros((fields, maps.shape[1]), np.float32) if total is None else total
        total[: len(maps)] += maps
    assert total is not None
    nside = nside_of(total.shape[1])
    fading = np.cos(np.pi / 2 * np.clip(np.arange(5 * nside // 2 + 1) / nside - 1.5, 0, 1)) ** 2
    return filtered(analyse(total, fading.size - 1), fading)

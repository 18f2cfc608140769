"""One frequency channel of an instrument."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cubesep.errors import InputError
from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.units import Unit
from cubesep.sphere.windows import cut_or_padded, gaussian_beam, half_power_fwhm, pixel_window


class Noise(NamedTuple):
    """What the simulator is told of a channel's noise.

    Depths are in µK_CMB arcmin. `variance` takes their place: maps of µK² per pixel, as II; II, QQ, UU; or
    II, IQ, IU, QQ, QU, UU. The power is multiplied by 1 + (ℓ / `ell_knee`)^`knee_slope`.
    """

    depth_uk_arcmin: float | None = None
    pol_depth_uk_arcmin: float | None = None
    ell_knee: float = 0.0
    knee_slope: float = -1.0
    variance: Any = None

    def check(self, channel: str) -> None:
        signed = (self.depth_uk_arcmin or 0, self.pol_depth_uk_arcmin or 0, self.ell_knee, -self.knee_slope)
        if not all(0 <= value < np.inf for value in signed):
            raise InputError(f"channel {channel}: depths and ell_knee cannot be negative, nor knee_slope positive")
        if self.pol_depth_uk_arcmin is not None and self.depth_uk_arcmin is None:
            raise InputError(f"channel {channel}: pol_depth_uk_arcmin needs depth_uk_arcmin beside it")


@dataclass(frozen=True, eq=False)
class Channel:
    """A frequency, a beam, and what else is known about a channel.

    `beam` holds b_ℓ from ℓ = 0, as one row or as rows T, E, B, and takes the place of `fwhm_arcmin`. With no
    `bandpass` the channel is a single frequency. Q and U are ignored unless it is `polarized`. `nside`, and the fields
    that it shares with `Noise`, serve the simulator only.
    """

    name: str
    freq_ghz: float
    fwhm_arcmin: float | None = None
    beam: np.ndarray | None = None
    bandpass: Bandpass | None = None
    pixel_window: bool = True
    depth_uk_arcmin: float | None = None
    pol_depth_uk_arcmin: float | None = None
    ell_knee: float = 0.0
    knee_slope: float = -1.0
    polarized: bool = True
    nside: int | None = None

    def __post_init__(self) -> None:
        if self.fwhm_arcmin is None and self.beam is None:
            raise InputError(f"channel {self.name} has no beam: give fwhm_arcmin (0 for none) or beam")
        if not self.freq_ghz > 0 or not (self.fwhm_arcmin or 0) >= 0:
            raise InputError(f"channel {self.name}: freq_ghz must be positive, and fwhm_arcmin not negative")
        self.noise.check(self.name)

    @property
    def noise(self) -> Noise:
        return Noise(self.depth_uk_arcmin, self.pol_depth_uk_arcmin, self.ell_knee, self.knee_slope)

    @property
    def band(self) -> Bandpass:
        return self.bandpass or Bandpass.single(self.freq_ghz)

    @property
    def width_arcmin(self) -> float:
        """The beam's FWHM as given, or else that of the Gaussian nearest its table."""
        return half_power_fwhm(np.array(self.beam, ndmin=2)[0]) if self.fwhm_arcmin is None else self.fwhm_arcmin

    def transfer(self, nside: int, lmax: int) -> np.ndarray:
        """Beam times pixel window, as rows T, E, B. A tabulated beam is zero beyond its table."""
        if self.beam is None:
            beam = gaussian_beam(self.width_arcmin, lmax)
        else:
            beam = cut_or_padded(np.broadcast_to(self.beam, (3, np.shape(self.beam)[-1])), lmax)
        return beam * pixel_window(nside, lmax) if self.pixel_window else beam

    def microkelvin_per(self, unit: Unit) -> float:
        """The factor that takes a map in `unit` to µK_CMB."""
        if unit.kind == "rj":
            per_kcmb = self.band.rj_per_cmb()
        elif unit.kind == "intensity":
            per_kcmb = self.band.mjysr_per_kcmb(self.freq_ghz)
        else:
            per_kcmb = 1.0
        return 1e6 * unit.scale / per_kcmb

    def changed(self, **changes: Any) -> Channel:
        """A copy with some fields replaced."""
        return replace(self, **changes)

    def widened(self, factor: float) -> Channel:
        """The same channel with a Gaussian beam `factor` times as wide."""
        return self if factor == 1 else self.changed(beam=None, fwhm_arcmin=self.width_arcmin * factor)

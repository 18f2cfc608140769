"""The Galaxy: log-normal clouds on a disc. All its components follow the dust's clouds in part."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from cubesep.errors import InputError
from cubesep.instrument.units import rj_per_cmb
from cubesep.sky.emitters import Diffuse, Emitter, Line, SkyModel
from cubesep.sky.fields import unit_field
from cubesep.sphere.healpix import nside_of, pixel_angles
from cubesep.sphere.resample import resample
from cubesep.sphere.windows import pixel_window, reciprocal
from cubesep.theory import emission

DUST_GHZ, LOW_GHZ = 353.0, 30.0


class Galaxy:
    """The geometry and the clouds that the components share."""

    def __init__(self, model: SkyModel) -> None:
        self.model = model
        theta, phi = pixel_angles(model.nside)
        self.height = np.abs(np.cos(theta)).astype(np.float32)
        self.inner = np.exp(2 * (np.cos(phi) - 1)).astype(np.float32)
        self.clouds = self.field("dust", -2.6)
        self.magnetic = self.field("dust angle", -2.5, 2)

    def field(self, label: str, slope: float, rows: int = 1) -> np.ndarray:
        return unit_field(self.model.seed, label, self.model.nside, slope, rows)

    def varying(self, label: str, mean: float, rms_per_index_scatter: float) -> np.ndarray:
        """A spectral parameter over the sky."""
        return mean + rms_per_index_scatter * self.model.index_scatter * self.field(label, -3.0)[0].clip(-3, 3)

    def disc(self, polar: float, steepness: float, core: float, ridge: float, ridge_height: float) -> np.ndarray:
        """`polar` at the poles, rising like a slab toward the plane, with a thin ridge toward the centre."""
        slab = polar / np.hypot(self.height, np.float32(core)) ** steepness
        return slab + ridge * self.inner * np.exp(-self.height / ridge_height)

    def polarized(self, intensity: np.ndarray, fraction: float, magnetic: np.ndarray) -> np.ndarray:
        # Long lines of sight through the disc average the field's direction away.
        coherence = 0.25 + 0.75 * np.tanh(self.height / 0.15)
        return np.concatenate([intensity, intensity * (fraction * coherence * magnetic)])

    def dust_intensity(self) -> np.ndarray:
        return self.disc(15, 1.6, 0.06, 4000, 0.03) * np.exp(0.65 * self.clouds)


def dust(galaxy: Galaxy, intensity: np.ndarray | None = None) -> Diffuse:
    amplitude = galaxy.polarized(galaxy.dust_intensity() if intensity is None else intensity, 0.06, galaxy.magnetic)
    shift, heating = galaxy.varying("dust index", 0, 1), np.exp(galaxy.varying("dust temperature", 0, 1))
    if galaxy.model.single_greybody:
        return Diffuse(
            amplitude, partial(emission.greybody, reference=DUST_GHZ, index=1.55 + shift, temperature=19.6 * heating)
        )
    cold_share = 1 / (1 + np.exp(galaxy.varying("cold dust", -0.6, 3)))
    return Diffuse(amplitude, partial(_two_greybodies, shift, heating, cold_share))


def _two_greybodies(shift: np.ndarray, heating: np.ndarray, cold_share: np.ndarray, freq: float) -> np.ndarray:
    """The indices and mean temperatures of Meisner and Finkbeiner's fit to Planck and IRAS."""
    cold = emission.greybody(freq, DUST_GHZ, 1.63 + shift, 9.75 * heating)
    warm = emission.greybody(freq, DUST_GHZ, 2.82 + shift, 15.7 * heating)
    return cold_share * cold + (1 - cold_share) * warm


def synchrotron(galaxy: Galaxy, intensity: np.ndarray | None = None) -> Diffuse:
    if intensity is None:
        clouds = 0.4 * galaxy.clouds + 0.9 * galaxy.field("synchrotron", -3.0)
        intensity = galaxy.disc(26, 0.7, 0.2, 1000, 0.05) * np.exp(0.4 * clouds)
    magnetic = 0.4 * galaxy.magnetic + 0.9 * galaxy.field("synchrotron angle", -3.0, 2)
    index = galaxy.varying("synchrotron index", -3.0, 1)
    return Diffuse(
        galaxy.polarized(intensity, 0.19, magnetic), partial(emission.power_law, reference=LOW_GHZ, index=index)
    )


def free_free(galaxy: Galaxy, intensity: np.ndarray | None = None) -> Diffuse:
    if intensity is None:
        clouds = 0.6 * galaxy.clouds + 0.8 * galaxy.field("ionized gas", -2.4)
        intensity = galaxy.disc(5, 1.8, 0.05, 12000, 0.015) * np.exp(1.0 * clouds)
    kelvin = 7000 * np.exp(galaxy.varying("electron temperature", 0, 2))
    return Diffuse(intensity, partial(emission.free_free, reference=LOW_GHZ, electron_kelvin=kelvin))


def spinning_dust(galaxy: Galaxy, intensity: np.ndarray | None = None) -> Diffuse:
    if intensity is None:
        intensity = 0.6 * galaxy.dust_intensity() * np.exp(0.25 * galaxy.field("small grains", -2.8))
    peak = 22 * np.exp(galaxy.varying("spinning dust peak", 0, 2))
    return Diffuse(intensity, partial(emission.spinning_dust, reference=LOW_GHZ, peak=peak, width=0.46))


def carbon_monoxide(galaxy: Galaxy) -> list[Emitter]:
    """Molecules form only where the dust shields them."""
    column = galaxy.dust_intensity()
    intensity = 0.007 * column / (1 + (300 / column) ** 2) * np.exp(0.4 * galaxy.field("molecules", -2.3))
    excitation = np.exp(galaxy.varying("CO excitation", 0, 2))
    lines = enumerate(zip(emission.CO_RATIOS, emission.CO_LINES_GHZ, strict=True))
    return [Line(intensity * share * excitation**level, freq) for level, (share, freq) in lines]


CONTINUA: dict[str, Callable[..., Diffuse]] = {
    "synchrotron": synchrotron,
    "free_free": free_free,
    "spinning_dust": spinning_dust,
    "dust": dust,
}


def from_template(name: str, galaxy: Galaxy, maps: np.ndarray, freq_ghz: float) -> Diffuse:
    """A component that equals the user's maps (µK_CMB) at their frequency. Lacking Q and U, it gets the model's."""
    if not np.isfinite(maps).all():
        raise InputError(f"the {name} template has a large unobserved area: give one that covers the whole sky")
    nside, native = galaxy.model.nside, nside_of(maps.shape[-1])
    maps = resample(maps, reciprocal(pixel_window(native, 5 * min(nside, native) // 2))[: len(maps)], nside)
    maps = maps * float(rj_per_cmb(freq_ghz))
    model = CONTINUA[name](galaxy, maps[:1])
    law: emission.Law = model.law
    return Diffuse((maps if len(maps) > 1 else model.amplitude) / law(freq_ghz), law)

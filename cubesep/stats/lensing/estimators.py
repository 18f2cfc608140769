"""The quadratic estimate of the potential from T, the B modes that it makes of E, and their cross-spectrum with B."""

from __future__ import annotations

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.alm import filtered, power_spectrum
from cubesep.sphere.correlations import correlation, spectrum_of
from cubesep.sphere.deflection import by_potential, lensing_change
from cubesep.sphere.healpix import analyse, nside_of, synthesize
from cubesep.sphere.masks import apodized
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import ratio
from cubesep.stats.filtering import Filler, noise_power
from cubesep.theory.spectra import Cosmology

# Holes of less than a quarter of their 1.8° pixel are only filled: a taper around every source would leave no sky.
_HOLE_NSIDE, _KEPT_AROUND_A_HOLE = 32, 0.75


class Window:
    """T and E are filled, each outside its own mask. B is taken on the union of the masks, apodized."""

    def __init__(self, masks: np.ndarray, lmax: int, apodization_deg: float) -> None:
        self.lmax, self.nside, common = lmax, nside_of(masks.shape[1]), masks[0] & masks[1]
        self.temperature, self.polarization = Filler(masks, "T", lmax), Filler(masks, "E", lmax)
        around = pixel_means(pixel_means(common, min(self.nside, _HOLE_NSIDE)), self.nside)
        self.weights = apodized(common | (around > _KEPT_AROUND_A_HOLE), 60 * apodization_deg)
        self.f_sky, fourth = (np.mean(self.weights**power * common, dtype=float) for power in (2, 4))
        if self.f_sky < 1e-3:
            raise InputError("lensing_b: the apodized T and P masks leave no sky; keep more, or lower apodization_deg")
        self.share_of_modes = self.f_sky**2 / fourth

    def b_modes(self, qu: np.ndarray) -> np.ndarray:
        return analyse(qu * self.weights, self.lmax)[1]

    def powers(self, signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """As `Filler.powers`."""
        powers = self.temperature.powers(signal, noise) + self.polarization.powers(signal, noise)
        for row, maps in zip(powers, (signal + noise, noise), strict=True):
            row[2] = power_spectrum(self.b_modes(self.polarization.filled(maps))) / self.f_sky
        return powers


class Lensing:
    """The filters for maps with this `transfer` (field, ell), and the spectra that the model then predicts."""

    def __init__(self, window: Window, transfer: np.ndarray, powers: np.ndarray, cosmology: Cosmology) -> None:
        spectra = cosmology.without_tensors.spectra(window.lmax)
        self.window, self.signal, potential = window, spectra.lensed[:3], spectra.potential[0]
        seen = cosmology.spectra(window.lmax).lensed[:3] * transfer**2
        self.inverse_variance = ratio(transfer, seen + noise_power(powers, seen))
        self.precision = self.inverse_variance * transfer
        response = potential_response(self.signal[0], self.precision[0])
        self.potential_noise = ratio(np.arange(window.lmax + 1) >= 2, response)
        self.wiener = ratio(potential, potential + self.potential_noise)
        # The template's own power, which is also its cross-spectrum with the lensed B modes.
        self.template_power = lensing_bb(self.signal[1] ** 2 * self.precision[1], potential * self.wiener)

    def potential(self, maps: np.ndarray) -> np.ndarray:
        """Harmonics with unit response on the unmasked sky, which still hold the mean field."""
        weighted = filtered(self.window.temperature.harmonics(maps)[:1], self.inverse_variance[0])
        return filtered(by_potential(weighted, filtered(weighted, self.signal[0]))[0], self.potential_noise)

    def template_and_cross(self, maps: np.ndarray, potential: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The template's B harmonics, and its cross-spectrum with the inverse-variance filtered B of the maps."""
        window, qu = self.window, self.window.polarization.filled(maps)
        e_modes = filtered(analyse(qu, window.lmax), np.outer([1, 0], self.inverse_variance[1] * self.signal[1]))
        template = lensing_change(filtered(potential[None], self.wiener), e_modes)
        template[0] = 0
        cross = power_spectrum(window.b_modes(qu), window.b_modes(synthesize(template, window.nside)))
        return template[1], cross * self.inverse_variance[2] / window.f_sky


def potential_response(signal: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """The response at each L of the estimator from T (Okamoto and Hu 2003), and so the inverse of its noise."""
    lmax, ell = signal.size - 1, np.arange(signal.size)
    gradient = signal * np.sqrt(ell * (ell + 1.0))
    plain, crossed = correlation(precision, 0, 0), correlation(precision * gradient, 1, 0) ** 2
    parts = [spectrum_of(plain * correlation(precision * gradient**2, 1, n) - n * crossed, 1, n, lmax) for n in (1, -1)]
    return ell * (ell + 1) / 2 * (parts[0] + parts[1])


def lensing_bb(ee: np.ndarray, potential: np.ndarray) -> np.ndarray:
    """The B-mode power of ∇φ·∇P, for independent E and φ with these spectra (Smith et al. 2012)."""
    lmax, ell = ee.size - 1, np.arange(ee.size)
    raised, lowered = (np.sqrt(np.maximum(ell * (ell + 1.0) - shift, 0)) for shift in (6, 2))
    total = np.zeros(lmax + 1)
    for sign in (1, -1):
        along, across = (correlation(potential * ell * (ell + 1), 1, n) for n in (sign, -sign))
        product = along * (correlation(ee * raised**2, 3, 3 * sign) + correlation(ee * lowered**2, 1, sign))
        product += 2 * across * correlation(ee * raised * lowered, 3, sign)
        total += sign / 8 * spectrum_of(product, 2, 2 * sign, lmax)
    return total

"""Pseudo-spectra: those of the maps times their weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numba
import numpy as np

from cubesep.sphere.alm import filtered, power_spectrum
from cubesep.sphere.healpix import analyse_masked, nside_of, occupied_rings, pixel_arcmin, rings, synthesize_gradient
from cubesep.sphere.masks import apodized, check_enough_sky
from cubesep.sphere.resample import pixel_means, resample
from cubesep.sphere.windows import gaussian_beam, ratio, reciprocal
from cubesep.stats.missing import check_observed

SPECTRA = ("TT", "EE", "BB", "TE", "TB", "EB")
FIELD_PAIRS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
_PURE_SMOOTHING_PIXELS, _PURE_MARGIN_PIXELS = 3, 3.6


def pairs_of_fields(fields: int) -> tuple[tuple[int, int], ...]:
    return FIELD_PAIRS[: 6 if fields > 1 else 1]


def pixel_weights(
    masks: np.ndarray, given: Sequence[np.ndarray | None], widths_arcmin: Sequence[float], lmax: int, pure: bool
) -> np.ndarray:
    """The apodized masks (mask_field, cell), times any weights that a user gave."""
    nside, first = nside_of(masks.shape[1]), apodized(masks[0], widths_arcmin[0])
    if pure and not masks[1].all():
        weights = np.array([first, _twice_differentiable(masks[1], widths_arcmin[1], _weights_reach(nside, lmax))])
    else:
        is_same = widths_arcmin[0] == widths_arcmin[1] and np.array_equal(masks[0], masks[-1])
        weights = np.array([first, *(first if is_same else apodized(mask, widths_arcmin[1]) for mask in masks[1:])])
    for row, own in zip(weights, given, strict=True):
        row *= 1 if own is None else pixel_means(own, nside)
    return check_enough_sky(weights)


def _weights_reach(nside: int, lmax: int) -> int:
    return min(3 * nside - 1, 3 * lmax)


def _twice_differentiable(mask: np.ndarray, width_arcmin: float, reach: int) -> np.ndarray:
    """Purification takes second derivatives, from harmonics up to `reach`, so the taper is smoothed.

    It starts a margin away from the mask: the step that the mask would cut in its foot leaks E into the lowest bands.
    """
    nside = nside_of(mask.size)
    pixel = pixel_arcmin(nside) * 3 * nside / (reach + 1)
    tapered = apodized(apodized(mask, _PURE_MARGIN_PIXELS * pixel) == 1, width_arcmin)
    return resample(tapered[None], gaussian_beam(_PURE_SMOOTHING_PIXELS * pixel, reach)[:1], nside)[0].clip(0, 1) * mask


def spin_norm(lmax: int) -> np.ndarray:
    """√((ℓ + 2)! / (ℓ − 2)!), by which B is multiplied when two derivatives make it a scalar."""
    ell = np.arange(lmax + 1.0)
    return np.sqrt(np.abs((ell - 1) * ell * (ell + 1) * (ell + 2)))


class MaskedSky:
    """Weights (mask_field, cell), and all that pseudo-spectra up to `lmax` need of them."""

    def __init__(self, weights: np.ndarray, lmax: int, *, pure: bool, remove_dipole: bool) -> None:
        self.weights, self.lmax, self.pure = weights, lmax, pure
        nside = nside_of(weights.shape[1])
        self._rings = [occupied_rings(one) for one in weights]
        distinct, reach = range(1 if np.array_equal(weights[0], weights[-1]) else 2), _weights_reach(nside, lmax)
        alm = np.vstack([analyse_masked(weights[[n]], reach, 0, self._rings[n], refine=pure) for n in distinct])[
            [0, -1]
        ]
        self.weight_spectra = power_spectrum(alm[[0, 0, 1]], alm[[0, 1, 1]])  # TT, TP and PP
        self._derivatives = _derivatives(alm[1], self.weight_spectra.shape[1] - 1, weights[-1]) if pure else []
        self._dipole_solver = None
        if remove_dipole:
            blank = np.zeros_like(weights[0])
            gram = [self._weigh(blank, -unit, np.empty_like(blank)) for unit in np.eye(4)]
            self._dipole_solver = np.linalg.pinv(gram, 1e-9)

    def spectra(self, maps: np.ndarray) -> np.ndarray:
        """C_ℓ (..., spectrum, ell) of maps (..., stokes, cell)."""
        pairs = pairs_of_fields(len(self.weights))
        found = np.zeros((*maps.shape[:-2], len(pairs), self.lmax + 1))
        for index in np.ndindex(maps.shape[:-2]):
            alm = self._harmonics(maps[index])
            for row, (a, b) in enumerate(pairs):
                found[index][row] = power_spectrum(alm[a], alm[b])
        return found

    def _harmonics(self, maps: np.ndarray, *, cleared: bool = False) -> list[np.ndarray]:
        weighted = np.empty(maps[-2:].shape, np.float32)
        if self._dipole_solver is None:
            np.multiply(maps[0], self.weights[0], out=weighted[0])
        else:
            self._weigh(maps[0], self._dipole_solver @ self._weigh(maps[0], np.zeros(4), weighted[0]), weighted[0])
        alm = [*analyse_masked(weighted[:1], self.lmax, 0, self._rings[0])]
        if len(maps) > 1:
            alm += [*analyse_masked(np.multiply(maps[1:], self.weights[1], out=weighted), self.lmax, 2, self._rings[1])]
        quadrupoles = [one[2] for one in alm]
        if not cleared and not np.isfinite(quadrupoles).all():
            return self._harmonics(np.where(self.weights[[0, -1, -1][: len(maps)]] > 0, maps, 0), cleared=True)
        check_observed(quadrupoles)
        if self.pure and len(maps) > 1:
            alm[2] += self._counterterms(*maps[1:])
        return alm

    def _counterterms(self, q: np.ndarray, u: np.ndarray) -> np.ndarray:
        """What makes B pure (Smith 2006): the terms in the weights' first and second derivatives."""
        (a, b), (c, d) = self._derivatives
        ell, norm = np.arange(self.lmax + 1.0), spin_norm(self.lmax)
        first = analyse_masked(np.array([a * q + b * u, a * u - b * q], np.float32), self.lmax, 1, self._rings[1])[1]
        second = analyse_masked(np.array([c * u - d * q], np.float32), self.lmax, 0, self._rings[1])[0]
        return filtered(first, ratio(2 * np.sqrt(ell * (ell + 1)), norm)) + filtered(second, reciprocal(norm))

    def _weigh(self, values: np.ndarray, dipole: np.ndarray, out: np.ndarray) -> np.ndarray:
        ring = rings(nside_of(values.size))
        return _weigh(values, dipole, self.weights[0], out, ring["theta"], ring["phi0"], ring["nphi"].astype(np.int64))


def _derivatives(alm: np.ndarray, lmax: int, weights: np.ndarray) -> list[np.ndarray]:
    """Of spin 1 and 2. They are cut to the weights' support, so that no masked pixel counts."""
    ell, nside = np.arange(lmax + 1.0), nside_of(weights.size)
    factors = {1: -np.sqrt(ell * (ell + 1)), 2: spin_norm(lmax)}
    return [synthesize_gradient(filtered(alm, one), nside, spin) * (weights > 0) for spin, one in factors.items()]


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _weigh(
    values: np.ndarray,
    dipole: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    theta: np.ndarray,
    phi0: np.ndarray,
    nphi: np.ndarray,
) -> np.ndarray:
    """Write weights × (values − monopole − dipole), and return its sums with 1, x, y and z."""
    moments, start = np.zeros(4), 0
    for ring in range(theta.size):
        z, turn = math.cos(theta[ring]), np.exp(2j * math.pi / nphi[ring])
        level, slope, quarter = dipole[0] + dipole[3] * z, complex(dipole[1], -dipole[2]), nphi[ring] // 4
        xy, total, first = math.sin(theta[ring]) * np.exp(1j * phi0[ring]), 0.0, 0j
        for a in range(start, start + quarter):  # four pixels at right angles share one x + iy
            b, c, d, tilt = a + quarter, a + 2 * quarter, a + 3 * quarter, slope * xy
            out[a] = at_a = weights[a] * (values[a] - level - tilt.real)
            out[b] = at_b = weights[b] * (values[b] - level + tilt.imag)
            out[c] = at_c = weights[c] * (values[c] - level + tilt.real)
            out[d] = at_d = weights[d] * (values[d] - level - tilt.imag)
            total += at_a + at_b + at_c + at_d
            first, xy = first + complex(at_a - at_c, at_b - at_d) * xy, xy * turn
        moments += np.array([total, first.real, first.imag, total * z])
        start += nphi[ring]
    return moments

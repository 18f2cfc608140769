"""How each spherical shell of the primordial potential Φ shows in T and E, from CAMB's transfer functions."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from cubesep.theory.spectra import Cosmology, running_camb

POWERS = (0, 1, 1 / 3, 2 / 3)  # of Φ's spectrum, in α, β, γ and δ
_LEAST_CAMB_LMAX = 2500  # so that the wavenumbers reach beyond the damping scale
_FINEST_MPC, _GROWTH, _COARSEST_MPC = 2.5, 0.04, 100.0  # steps in radius, away from last scattering
_BESSEL_STEP = 0.5
_K_STEP = 1.9  # times the horizon: above 2π/3, Δ_ℓ(k) j_ℓ(kr) aliases within twice the distance to last scattering
_DAMPED_K = 0.25  # per Mpc


class Shells(NamedTuple):
    radii: np.ndarray  # Mpc
    volumes: np.ndarray  # r² dr
    ells: np.ndarray
    sampled: np.ndarray  # at `ells`

    def functions(self, lmax: int) -> np.ndarray:
        """α, β, γ and δ as (ell, field, function, radius), in µK: (2/π) ∫ k² dk P_Φ(k)^power Δ_ℓ(k) j_ℓ(kr)."""

        # β falls as ℓ⁻², which a spline follows poorly.
        def trend(ell: np.ndarray) -> np.ndarray:
            return ((ell * (ell + 1.0))[:, None] ** -np.array(POWERS))[:, None, :, None]

        ell, values = np.arange(2, lmax + 1), np.zeros((lmax + 1, *self.sampled.shape[1:]))
        values[2:] = CubicSpline(self.ells, self.sampled / trend(self.ells))(ell) * trend(ell)
        return values


@lru_cache(maxsize=4)
def shells(cosmology: Cosmology, lmax: int) -> Shells:
    """A quadrature in radius that is fine enough for any of the separable shapes."""
    scalar = cosmology.without_tensors
    ells, k, transfer, spectrum, last_scattering = _transfer_functions(scalar, max(lmax, _LEAST_CAMB_LMAX))
    ells = ells[: np.searchsorted(ells, lmax) + 4]
    radii = _radii(last_scattering)
    x = np.arange(0, k[-1] * radii[-1] + 1, _BESSEL_STEP)
    bessel = CubicSpline(x, _spherical_bessel(ells, x))
    measure = 2 / np.pi * k**2 * np.gradient(k) * spectrum ** np.array(POWERS)[:, None]
    integrand = np.einsum("xlk,fk->lxfk", transfer[:, : ells.size], measure).reshape(ells.size, -1, k.size)
    sampled = np.concatenate([integrand @ bessel(k * r).T.copy()[..., None] for r in radii], axis=-1)
    sampled = sampled.reshape(ells.size, 2, len(POWERS), -1)
    sampled[:, :, 0, radii > 1.2 * last_scattering] = 0  # α is causal: well beyond the horizon it holds only errors
    return Shells(radii, radii**2 * np.gradient(radii), ells, sampled)


@lru_cache(maxsize=2)
def _transfer_functions(
    cosmology: Cosmology, lmax: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """Multipoles, wavenumbers, Δ (field, ell, k) per unit Φ, Φ's spectrum, and the distance to last scattering."""
    with running_camb() as camb:
        settings = camb.set_params(**cosmology.model_dump(exclude={"r"}), lmax=lmax, DoLensing=False)
        settings.NonLinear = camb.model.NonLinear_none
        results = camb.get_transfer_functions(settings)
        # CAMB spaces its wavenumbers for Δ², and how finely depends on its version.
        k = results.get_cmb_transfer_data().q
        if (step := np.diff(k)[k[1:] < _DAMPED_K].max() * results.tau0) > _K_STEP:
            settings.Accuracy.IntkAccuracyBoost *= step / _K_STEP
            results = camb.get_transfer_functions(settings)
        data = results.get_cmb_transfer_data()
        ells, k, transfer = np.array(data.L), np.array(data.q), np.array(data.delta_p_l_k[:2])
        curvature, horizon = settings.scalar_power(k), results.tau0
        last_scattering = horizon - results.tau_maxvis
    transfer[1] *= np.sqrt((ells - 1.0) * ells * (ells + 1) * (ells + 2))[:, None]
    # Φ is 3/5 of the curvature ζ, and has the sign of Bardeen's potential: on large scales T = −Φ/3.
    transfer *= 5 / 3 * settings.TCMB * 1e6
    # CAMB's last wavenumbers are too far apart for a Bessel function.
    dense = np.flatnonzero(np.diff(k) > np.pi / horizon)[0]
    k, spectrum = k[:dense], (2 * np.pi**2 * (3 / 5) ** 2 * curvature / k**3)[:dense]
    # It also ends each Δ_ℓ abruptly at kr = 80 ℓ, which would make α ring in radius.
    end = np.minimum(80 * ells / horizon, k[-1])[:, None]
    taper = np.sin(np.pi / 2 * np.clip(3 * (1 - k / end), 0, 1)) ** 2
    return ells, k, transfer[..., :dense] * taper, spectrum, last_scattering


def _radii(last_scattering: float) -> np.ndarray:
    """From the observer to twice as far as last scattering: γ and δ reach well beyond the horizon."""

    def offsets(coarsest: float) -> np.ndarray:
        steps = np.minimum(_FINEST_MPC * (1 + _GROWTH) ** np.arange(1000), coarsest).cumsum()
        return steps[steps < last_scattering]

    return last_scattering + np.concatenate([-offsets(_COARSEST_MPC)[::-1], [0], offsets(np.inf)])


def _spherical_bessel(ells: np.ndarray, x: np.ndarray) -> np.ndarray:
    """j_ℓ (x, ell) by upward recurrence, which holds past ℓ = x until j has fallen by about 1e8."""
    inverse, rows = 1 / np.maximum(x, _BESSEL_STEP), []
    before, current = np.cos(x) * inverse * (x > 0), np.sin(x) * inverse
    for ell in range(1, ells[-1] + 1):
        before, current = current, (2 * ell - 1) * inverse * current - before
        falling = slice(np.searchsorted(x, ell))
        current[falling] *= (current[falling] > 0) & (current[falling] < before[falling])
        if ell in ells:
            rows.append(current)
    return np.transpose(rows)

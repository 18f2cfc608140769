"""CAMB's lensed spectra as functions of the six ΛCDM parameters, and their expansion in them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np
from scipy.interpolate import make_interp_spline

from cubesep.errors import InputError
from cubesep.theory.spectra import camb_lock

PARAMETERS = ("ombh2", "omch2", "theta_MC_100", "tau", "logA", "ns")
# The flat priors. Spectra that end before the second peak fill much of this box.
LOWER, UPPER = np.array([[0.012, 0.06, 1.0, 0.01, 2.5, 0.8], [0.035, 0.22, 1.08, 0.3, 3.7, 1.2]])
FIDUCIAL = (0.022383, 0.12011, 1.040909, 0.0543, 3.0448, 0.96605)
STEPS = np.array([0.0007, 0.004, 0.0015, 0.015, 0.04, 0.015])
_SLOW = 4  # the last two parameters change only the primordial spectrum
_NODE_SPACING, _DENSE_NODES = 12, 48
_WIDE_RUNS = 64
# The parameters that each term multiplies, with −1 for none. The constant comes first.
_QUADRATIC = np.array(list(combinations_with_replacement(range(-1, len(PARAMETERS)), 2)))
_QUARTIC = np.array(
    [(-1, -1, *term) for term in _QUADRATIC]
    + [term for term in combinations_with_replacement(range(-1, 3), 4) if term[1] >= 0]
)


def nodes_to(lmax: int) -> np.ndarray:
    """The multipoles at which spectra are expanded; CAMB's own are further apart."""
    return np.r_[2:_DENSE_NODES, _DENSE_NODES : max(lmax, _DENSE_NODES) + _NODE_SPACING : _NODE_SPACING]


def on_nodes(windows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Windows (..., multipole) as they act on a spectrum that is a cubic spline through its nodes."""
    return windows[..., 2:] @ make_interp_spline(nodes, np.eye(nodes.size))(np.arange(2, windows.shape[-1]))


def camb_spectra(points: np.ndarray, lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """D_ℓ (point, [TT, EE, BB, TE], ell) in µK², and H0. Points that differ only in logA and ns share one CAMB run."""
    import camb

    # Lensing needs spectra well beyond `lmax`, and its non-linear part shows only at high ℓ.
    accuracy = {"lmax": lmax + 500, "lens_potential_accuracy": 0 if lmax < 800 else 1 if lmax < 3300 else 4}
    spectra, hubble = np.empty((len(points), 4, lmax + 1)), np.empty(len(points))
    runs: dict[tuple[float, ...], Any] = {}
    with camb_lock:
        for row, (ombh2, omch2, theta, tau, log_amplitude, ns) in enumerate(points):
            primordial, slow = {"As": 1e-10 * np.exp(log_amplitude), "ns": ns}, tuple(points[row, :_SLOW])
            try:
                if slow not in runs:
                    background = {"ombh2": ombh2, "omch2": omch2, "cosmomc_theta": theta / 100, "tau": tau}
                    settings = camb.set_params(**background, **primordial, **accuracy, theta_H0_range=(10, 400))
                    runs = {slow: camb.get_transfer_functions(settings)}
                # The non-linear correction stays that of the run: a small part of lensing, which the check covers.
                runs[slow].power_spectra_from_transfer(camb.InitialPowerLaw(**primordial), silent=True)
            except (camb.CAMBError, ValueError) as error:
                raise InputError(f"parameters: CAMB fails at {points[row].round(4)} ({error}); raise lmax") from None
            spectra[row], hubble[row] = runs[slow].get_lensed_scalar_cls(lmax, CMB_unit="muK").T, runs[slow].Params.H0
    return spectra, hubble


@dataclass(frozen=True)
class Expansion:
    """ln TT, ln EE, ln BB, the correlation of T with E, and ln H0, each a polynomial in the parameters."""

    centre: np.ndarray
    steps: np.ndarray
    nodes: np.ndarray
    factors: np.ndarray
    coefficients: np.ndarray = field(default_factory=lambda: np.empty(0))  # (term, [spectrum × node, H0])

    def spectra(self, points: np.ndarray) -> np.ndarray:
        """D_ℓ (point, [TT, EE, BB, TE], node)."""
        values = (self._terms(points) @ self.coefficients[:, :-1]).reshape(len(points), 4, -1)
        values[:, :3] = np.exp(values[:, :3])
        values[:, 3] *= np.sqrt(values[:, 0] * values[:, 1])
        return values

    def hubble(self, points: np.ndarray) -> np.ndarray:
        return np.exp(self._terms(points) @ self.coefficients[:, -1])

    def exact_at(self, point: np.ndarray) -> Self:
        """The same derivatives, with the constant that gives CAMB's own spectra at this point."""
        coefficients = self.coefficients.copy()
        coefficients[0] += (_expanded_values(point[None], self.nodes) - self._terms(point[None]) @ coefficients)[0]
        return replace(self, coefficients=coefficients)

    def _terms(self, points: np.ndarray) -> np.ndarray:
        x = (points - self.centre) / self.steps
        x[:, :2] = np.log(points[:, :2] / self.centre[:2]) * self.centre[:2] / self.steps[:2]  # spectra go as powers
        return np.column_stack([x, np.ones(len(x))])[:, self.factors].prod(axis=-1)

    def _fitted_to(self, points: np.ndarray) -> Self:
        return replace(self, coefficients=np.linalg.lstsq(self._terms(points), _expanded_values(points, self.nodes))[0])


@lru_cache(maxsize=8)
def expand(lmax: int, centre: tuple[float, ...] = FIDUCIAL) -> Expansion:
    """To second order by finite differences, from 15 CAMB runs."""
    unit, (first, second) = np.eye(len(PARAMETERS)), np.triu_indices(len(PARAMETERS), 1)
    offsets = np.vstack([0 * unit[0], unit, -unit, unit[first] + unit[second]])
    # Those that share a run follow each other, and the first of them has the central logA and ns.
    offsets = offsets[np.lexsort((np.abs(offsets[:, _SLOW:]).sum(axis=1), *offsets[:, :_SLOW].T))]
    blank = Expansion(np.clip(centre, LOWER + STEPS, UPPER - STEPS), STEPS, nodes_to(lmax), _QUADRATIC)
    return blank._fitted_to(blank.centre + offsets * STEPS)


def expand_widely(lmax: int, samples: np.ndarray) -> Expansion:
    """To fourth order in the densities and θ, by least squares over a wide posterior's samples."""
    centre, steps = samples.mean(axis=0), samples.std(axis=0)
    scaled, chosen = (samples - centre) / steps, [0]
    apart = np.full(len(samples), np.inf)
    while len(chosen) < _WIDE_RUNS:  # each the furthest from those before, so that the tails are covered
        apart = np.minimum(apart, np.square(scaled[:, :_SLOW] - scaled[chosen[-1], :_SLOW]).sum(axis=1))
        chosen.append(int(apart.argmax()))
    points = samples[chosen].repeat(2, axis=0)
    points[1::2, _SLOW:] = samples[: 7 * _WIDE_RUNS : 7, _SLOW:]
    return Expansion(centre, steps, nodes_to(lmax), _QUARTIC)._fitted_to(points)


def _expanded_values(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    spectra, hubble = camb_spectra(points, int(nodes[-1]))
    tt, ee, bb, te = spectra[..., nodes].swapaxes(0, 1)
    return np.column_stack([np.log(tt), np.log(ee), np.log(bb), te / np.sqrt(tt * ee), np.log(hubble)])

"""Monopoles and dipoles."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cubesep.sphere.alm import alm_size
from cubesep.sphere.healpix import nside_of, ring_base, synthesize
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import pixel_window

_UNEVEN_PIXELS = 0.01  # the share of the variance by which pixels of different shapes depart from one window
_SCATTER, _TEMPLATE = 2.0, 3.0  # times the stated error, as errors are alike over many pixels


def dipole_basis(nside: int, pixels: np.ndarray) -> np.ndarray:
    """1, x, y and z at some pixels, as (pixel, 4)."""
    return np.column_stack([np.ones(pixels.size), ring_base(nside).pix2vec(pixels)])


def fit_dipole(
    values: np.ndarray, kept: np.ndarray, spectrum: np.ndarray, error: np.ndarray | None = None
) -> np.ndarray:
    """The monopole and the dipole's x, y and z of a map within a mask, beside a Gaussian field with that C_ℓ.

    Plain least squares would take a few µK of the CMB's other multipoles for them. `error` (cell) is what
    else the map may hold: at random, and as a template of either sign.
    """
    nside = min(16, max(2, nside_of(kept.size) // 8))
    share = pixel_means(kept, nside)
    pixels = np.flatnonzero(share >= min(0.5, share.max()))
    basis, ell = dipole_basis(nside, pixels), np.arange(min(spectrum.size, 4 * nside))
    power = (2 * ell + 1) / (4 * np.pi) * spectrum[: ell.size] * pixel_window(nside, ell[-1])[0] ** 2 * (ell >= 2)
    chords = np.linspace(0, 2, 4000)
    apart = np.sqrt(np.maximum(2 - 2 * basis[:, 1:] @ basis[:, 1:].T, 0))
    covariance = np.interp(apart, chords, np.polynomial.legendre.legval(1 - chords**2 / 2, power))
    covariance[np.diag_indices(pixels.size)] += power.sum() * (_UNEVEN_PIXELS + (1 - share[pixels]) ** 2)
    if error is not None:
        error = pixel_means(error * kept, nside)[pixels] / share[pixels]
        covariance[np.diag_indices(pixels.size)] += (_SCATTER * error) ** 2
        faint = error <= np.quantile(error, 0.6)
        template = error - basis @ np.linalg.lstsq(basis[faint], error[faint])[0]
        covariance += _TEMPLATE**2 * np.outer(template, template)
    solved = cho_solve(cho_factor(covariance, overwrite_a=True), basis)
    # A coarse pixel that is partly masked is off its centre, which a dipole of mK would show. So most of it goes first.
    few = np.flatnonzero(kept)[:: 1 + kept.size // 50_000 * 2]
    rough = np.linalg.lstsq(dipole_basis(nside_of(kept.size), few), values[few])[0]
    rest = values - dipole_map(rough, nside_of(kept.size))
    means = pixel_means(rest * kept, nside)[pixels] / share[pixels]
    return rough + np.linalg.lstsq(solved.T @ basis, solved.T @ means)[0]


def dipole_harmonics(coefficients: np.ndarray, lmax: int) -> np.ndarray:
    """The harmonics (lm) of a monopole and a dipole's x, y and z."""
    monopole, x, y, z = coefficients * math.sqrt(4 * math.pi)
    alm = np.zeros(alm_size(lmax), np.complex64)
    alm[[0, 1, lmax + 1]] = monopole, z / math.sqrt(3), (1j * y - x) / math.sqrt(6)
    return alm


def dipole_map(coefficients: np.ndarray, nside: int) -> np.ndarray:
    return synthesize(dipole_harmonics(coefficients, 1)[None], nside)[0]

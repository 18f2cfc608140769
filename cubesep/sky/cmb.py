"""CMB skies: Gaussian with lensed spectra, or lensed by deflection."""

from __future__ import annotations

import numpy as np

from cubesep.sky.random import stream
from cubesep.sphere.alm import add_filtered, alm_size, white_alm
from cubesep.sphere.lensing import lensed
from cubesep.sphere.windows import ratio
from cubesep.theory.spectra import LMAX, Cosmology

# B modes at any ℓ are made from E and φ at far higher ones.
_LEAST_SOURCE_LMAX = 3000
_SOURCE_MARGIN = 1000


def draw_gaussian(seed: int, index: int | str, cosmology: Cosmology, lmax: int, fields: int) -> np.ndarray:
    """Harmonics in µK of T, or of T, E and B, with the lensed spectra."""
    tt, ee, bb, te = cosmology.spectra(lmax).lensed
    covariance = {"TT": tt, "EE": ee, "BB": bb, "ET": te}
    return _correlated(seed, index, "TEB"[:fields], covariance)


def draw_unlensed(seed: int, index: int | str, cosmology: Cosmology, lmax: int) -> np.ndarray:
    """Harmonics of the unlensed T, E and B, and of the potential φ, which is correlated with T and E."""
    _, (tt, ee, bb, te), (pp, pt, pe) = cosmology.spectra(lmax)
    return _correlated(seed, index, "TEBP", {"TT": tt, "EE": ee, "BB": bb, "ET": te, "PP": pp, "PT": pt, "PE": pe})


def draw_lensed(seed: int, index: int | str, cosmology: Cosmology, lmax: int, fields: int) -> np.ndarray:
    """The sky of `draw_unlensed`, deflected by its potential."""
    alm = draw_unlensed(seed, index, cosmology, min(LMAX, max(_LEAST_SOURCE_LMAX, lmax + _SOURCE_MARGIN)))
    return lensed(alm[:fields], alm[3], lmax)


def _correlated(seed: int, index: int | str, fields: str, covariance: dict[str, np.ndarray]) -> np.ndarray:
    """Gaussian fields by a Cholesky factor for each ℓ, so that each field is the same whichever follow it."""
    lmax = covariance["TT"].size - 1
    factor = np.zeros((len(fields), len(fields), lmax + 1))
    alm = np.zeros((len(fields), alm_size(lmax)), np.complex64)
    for column, source in enumerate(fields):
        white = white_alm(stream(seed, "cmb", source, index), lmax)
        for row in range(column, len(fields)):
            rest = covariance.get(fields[row] + source, 0) - (factor[row] * factor[column]).sum(axis=0)
            factor[row, column] = np.sqrt(np.maximum(rest, 0)) if row == column else ratio(rest, factor[column, column])
            if factor[row, column].any():
                add_filtered(alm[row], white, factor[row, column])
    return alm

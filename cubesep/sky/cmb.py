"""CMB skies: Gaussian with lensed spectra, or lensed by deflection."""

from __future__ import annotations

import numpy as np

from cubesep.sky.non_gaussian import local_part
from cubesep.sky.random import stream
from cubesep.sphere.alm import add_filtered, alm_size, white_alm
from cubesep.sphere.lensing import lensed
from cubesep.sphere.windows import ratio
from cubesep.theory.spectra import LMAX, Cosmology

# B modes at any ℓ are made from E and φ at far higher ones.
_LEAST_SOURCE_LMAX = 3000
_SOURCE_MARGIN = 1000


def draw_gaussian(
    seed: int, index: int | str, cosmology: Cosmology, lmax: int, fields: int, fnl: float = 0.0
) -> np.ndarray:
    """Harmonics in µK of T, or of T, E and B, with the lensed spectra. `fnl` adds its part to the same Gaussian sky."""
    tt, ee, bb, te = spectra = cosmology.spectra(lmax).lensed
    alm = _correlated(seed, index, "TEB" if fnl else "TEB"[:fields], {"TT": tt, "EE": ee, "BB": bb, "ET": te})
    if fnl:
        alm[:2] += fnl * local_part(alm[:2], spectra, cosmology, lmax)
    return alm[:fields]


def draw_unlensed(
    seed: int, index: int | str, cosmology: Cosmology, lmax: int, fnl: float = 0.0, fnl_lmax: int | None = None
) -> np.ndarray:
    """Harmonics of the unlensed T, E and B, and of the potential φ, which is correlated with T and E."""
    _, spectra, (pp, pt, pe) = cosmology.spectra(lmax)
    tt, ee, bb, te = spectra
    alm = _correlated(seed, index, "TEBP", {"TT": tt, "EE": ee, "BB": bb, "ET": te, "PP": pp, "PT": pt, "PE": pe})
    if fnl:
        alm[:2] += fnl * local_part(alm[:2], spectra, cosmology, fnl_lmax or lmax)
    return alm


def draw_lensed(
    seed: int, index: int | str, cosmology: Cosmology, lmax: int, fields: int, fnl: float = 0.0
) -> np.ndarray:
    """The sky of `draw_unlensed`, deflected by its potential."""
    source_lmax = min(LMAX, max(_LEAST_SOURCE_LMAX, lmax + _SOURCE_MARGIN))
    alm = draw_unlensed(seed, index, cosmology, source_lmax, fnl, lmax)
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

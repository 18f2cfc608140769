"""Local non-Gaussianity, Φ = Φ_G + f_NL Φ_G², on a given Gaussian sky (Section 2.2.1)."""

from __future__ import annotations

import numpy as np

from cubesep.sphere.alm import add_filtered, alm_size, lmax_of, mixed
from cubesep.sphere.gauss_grid import cubic_grid
from cubesep.theory.radial import shells
from cubesep.theory.spectra import Cosmology

_LMAX = 3000
_EVERY_NTH_SHELL = 3  # the local shape has none of the cancellations that need them all


def local_part(gaussian: np.ndarray, spectra: np.ndarray, cosmology: Cosmology, lmax: int) -> np.ndarray:
    """What f_NL = 1 adds to T and E (2, lm) that have these TT, EE, BB and TE, from and to multipoles up to `lmax`.

    Φ_G on each shell is its mean given T and E. The rest of it adds nothing to the bispectrum (Hanson et al. 2009).
    """
    lmax = min(lmax, _LMAX)
    quadrature, grid = shells(cosmology, lmax), cubic_grid(lmax)
    tt, ee, _, te = spectra[:, : lmax + 1]
    inverse = np.linalg.pinv(np.array([[tt, te], [te, ee]]).T)
    result = np.zeros((2, alm_size(lmax_of(gaussian.shape[-1]))), np.complex64)
    for functions, volume in list(zip(quadrature.functions(lmax).T, quadrature.volumes, strict=True))[
        ::_EVERY_NTH_SHELL
    ]:
        alpha, beta = functions[:2]
        potential = grid.synthesize(mixed(np.einsum("xl,lxy->yl", beta, inverse)[None], gaussian))[0]
        square = grid.analyse(np.square(potential, out=potential), lmax)
        for field, window in zip(result, alpha * volume * _EVERY_NTH_SHELL, strict=True):
            add_filtered(field, square, window)
    return result

"""Gravitational lensing by deflection of the sky."""

from __future__ import annotations

import ducc0
import numpy as np

from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import spin_parts
from cubesep.sphere.threads import share_of_cores

_INTERPOLATION_ERROR = 1e-5
_BROADENING = 400  # how far beyond its own band limit a deflected sky still has power


def lensed(unlensed: np.ndarray, potential: np.ndarray, lmax: int) -> np.ndarray:
    """Harmonics (field, lm) up to `lmax` of X(n + ∇φ), with Q and U carried along the geodesic."""
    source_lmax, potential_lmax = lmax_of(unlensed.shape[-1]), lmax_of(potential.size)
    grid = gauss_grid((source_lmax + _BROADENING + lmax) // 2)
    rings, ell = grid.rings(), np.arange(potential_lmax + 1)
    result = []
    with share_of_cores(source_lmax) as threads:
        gradient = filtered(potential, np.sqrt(ell * (ell + 1.0)))[None]
        deflection = ducc0.sht.synthesis(
            alm=gradient, lmax=potential_lmax, spin=1, mode="GRAD_ONLY", nthreads=threads, **rings
        )
        angles = ducc0.misc.get_deflected_angles(
            deflect=deflection.T.astype(np.float64), calc_rotation=True, nthreads=threads, **rings
        )
        for spin, rows in spin_parts(len(unlensed)):
            transform = {"spin": spin, "nthreads": threads}
            values = ducc0.sht.synthesis_general(
                alm=unlensed[rows], lmax=source_lmax, loc=angles[:, :2], epsilon=_INTERPOLATION_ERROR, **transform
            )
            if spin:
                turn = (spin * angles[:, 2]).astype(np.float32)
                cosine, sine = np.cos(turn), np.sin(turn)
                values = np.array([cosine * values[0] - sine * values[1], sine * values[0] + cosine * values[1]])
            result.append(
                ducc0.sht.adjoint_synthesis(map=values, lmax=lmax, ringfactor=grid.cell_area, **transform, **rings)
            )
    return np.concatenate(result)

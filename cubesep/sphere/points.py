"""Point sources in harmonic space."""

from __future__ import annotations

import ducc0
import numpy as np

from cubesep.sphere.healpix import spin_parts
from cubesep.sphere.threads import share_of_cores


def point_harmonics(angles: np.ndarray, integrals: np.ndarray, lmax: int) -> np.ndarray:
    """Harmonics (field, lm) of delta functions at (source, [θ, φ]), with integrals (stokes, source) over the sphere."""
    values = np.asarray(integrals, np.float32)
    with share_of_cores(lmax) as threads:
        options = {"loc": angles, "lmax": lmax, "epsilon": 1e-5, "nthreads": threads}
        parts = [
            ducc0.sht.adjoint_synthesis_general(map=values[rows], spin=spin, **options)
            for spin, rows in spin_parts(len(values))
        ]
    return np.concatenate(parts)

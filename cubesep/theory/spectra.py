"""The fiducial CMB spectra."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

import numpy as np

from cubesep.sphere.windows import cut_or_padded


@cache
def _table() -> np.ndarray:
    with files(__package__).joinpath("fiducial_spectra.npy").open("rb") as file:
        return np.load(file)


def fiducial_spectra(lmax: int) -> np.ndarray:
    """Lensed C_ℓ in µK² for the Planck 2018 best fit, as rows TT, EE, BB and TE; zero beyond ℓ = 6143."""
    return cut_or_padded(_table(), lmax)

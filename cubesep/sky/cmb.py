"""Gaussian CMB skies with lensed spectra."""

from __future__ import annotations

import numpy as np

from cubesep.sky.random import stream
from cubesep.sphere.alm import add_filtered, alm_size, white_alm
from cubesep.sphere.windows import ratio
from cubesep.theory.spectra import fiducial_spectra


def draw_cmb(seed: int, index: int | str, transfer: np.ndarray) -> np.ndarray:
    """Harmonics of one sky, in µK, seen through `transfer`: T for one row, and T, E, B for three."""
    lmax = transfer.shape[-1] - 1
    tt, ee, bb, te = fiducial_spectra(lmax)
    e_from_t = ratio(te, np.sqrt(tt))
    own_amplitude = np.sqrt([tt, np.maximum(ee - e_from_t**2, 0), bb])
    alm = np.zeros((len(transfer), alm_size(lmax)), np.complex64)
    for row, field in enumerate("TEB"[: len(transfer)]):
        white = white_alm(stream(seed, "cmb", field, index), lmax)
        add_filtered(alm[row], white, own_amplitude[row] * transfer[row])
        if field == "T" and len(transfer) > 1:
            add_filtered(alm[1], white, e_from_t * transfer[1])
    return alm

"""Spectral parameters from Q and U alone, as constants or on coarse patches (A.2)."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize

from cubesep.separators.commander.global_fit import Sample
from cubesep.separators.commander.pixels import jacobians
from cubesep.separators.commander.setting import GAIN, Setting
from cubesep.sphere.healpix import npix_of


def patch_parameters(setting: Setting, sample: Sample, patch_nside: int) -> np.ndarray:
    """The scaled spectral parameters (parameter, cell) of each patch. With an Nside of 0, the whole sky's."""
    model, nside = setting.model, max(patch_nside, 1)
    rms = np.sqrt(setting.variance) / setting.instrument[:, GAIN]
    whitened = sample.data / np.sqrt(setting.variance * sample.oversampling)[:, None, None]
    patches = setting.patches(sample.pixels, nside)
    count, precision = model.mean.size - model.amplitudes, model.precision[model.amplitudes :]

    def best(values: np.ndarray, start: np.ndarray) -> np.ndarray:
        root = np.linalg.qr(values.reshape(len(values), -1).T).R.T

        def cost(spectral: np.ndarray) -> float:
            """χ² with every pixel's amplitudes at their best: the data's part outside the components' span."""
            mixing = jacobians(model, np.r_[np.ones(model.amplitudes), spectral][:, None])[0, : model.amplitudes]
            across = np.linalg.qr((mixing[setting.used] / rms).T, mode="complete").Q[:, setting.used.sum() :]
            return float(np.log1p(((across.T @ root) ** 2).sum() + precision @ spectral**2))

        options = {"xatol": 1e-4, "fatol": 1e-9, "initial_simplex": 0.9 * start + 0.1 * np.eye(count + 1, count)}
        return minimize(cost, start, method="Nelder-Mead", bounds=[(-1, 1)] * count, options=options).x

    fitted = np.tile(best(whitened, np.zeros(count)) if count else np.empty(0), (npix_of(nside), 1))
    for patch in np.unique(patches) if patch_nside and count else ():
        fitted[patch] = best(whitened[..., patches == patch], fitted[patch])
    return fitted.T.astype(np.float32)

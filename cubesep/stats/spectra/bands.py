"""What a Dataset of band powers holds, and band powers from elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from cubesep.cube.schema import labels
from cubesep.errors import InputError, unknown_name
from cubesep.sphere.bins import bin_limits, bin_middles
from cubesep.stats.spectra.estimators import band_means
from cubesep.stats.spectra.pseudo import SPECTRA

NOISE_INCLUDED = "included"
BAND, BAND_BY_BAND, WINDOW = "spectrum ell", "spectrum ell spectrum_2 ell_2", "spectrum ell true_spectrum multipole"


def band_dataset(variables: Any, spectra: Sequence[str], edges: np.ndarray, **attrs: Any) -> xr.Dataset:
    coords: dict[str, Any] = {name: labels(spectra) for name in ("spectrum", "spectrum_2", "true_spectrum")}
    coords |= {"ell": bin_middles(edges), "ell_2": bin_middles(edges), **bin_limits("ell", edges)}
    dataset = xr.Dataset(variables, coords, {"unit": "uK_CMB^2", "lmax": int(edges[-1]) - 1, **attrs})
    return dataset.assign_coords(multipole=np.arange(dataset.sizes["multipole"]))


def spectra_from_arrays(spectrum: str, edges: Any, dl: Any, errors: Any, *, ell: Any = None) -> xr.Dataset:
    """Anyone's band powers in µK², with the noise removed, as `Parameters` takes them.

    `edges` are each band's first multipole and the one after the last. `errors` are σ or a covariance. A band is the
    mean of D_ℓ; or, given its effective `ell`, ℓ(ℓ + 1)/2π there times a mean of C_ℓ weighted by ℓ(ℓ + 1), as Planck's.

    >>> spectra_from_arrays("TT", [30, 60, 90], [1479, 2035], [51, 55])["windows"].shape
    (1, 2, 1, 90)
    """
    if spectrum not in SPECTRA:
        raise unknown_name("spectrum", spectrum, SPECTRA)
    edges, dl, errors = np.asarray(edges, int), np.asarray(dl, float), np.asarray(errors, float)
    covariance = np.diag(errors**2) if errors.ndim == 1 else errors
    if dl.ndim != 1 or edges.shape != (dl.size + 1,) or edges[0] < 2 or (np.diff(edges) < 1).any():
        raise InputError(f"{dl.size} band powers need {dl.size + 1} rising edges, from ℓ = 2 up")
    if covariance.shape != (dl.size, dl.size) or (ell is not None and np.shape(ell) != dl.shape):
        raise InputError("give each band power one error, or a row of the covariance, and one `ell` if any")
    if not (np.isfinite(dl).all() and np.isfinite(covariance).all() and (np.diag(covariance) > 0).all()):
        raise InputError("band powers must be finite, and their errors positive")
    multipoles = np.arange(edges[-1])
    windows = ((multipoles >= edges[:-1, None]) & (multipoles < edges[1:, None])) / np.diff(edges)[:, None]
    if ell is not None:
        windows *= (np.multiply(ell, np.add(ell, 1)) / band_means(multipoles * (multipoles + 1.0), edges))[:, None]
    variables = {
        "dl": (BAND.split(), dl[None]),
        "sigma": (BAND.split(), np.sqrt(np.diag(covariance))[None]),
        "covariance": (BAND_BY_BAND.split(), covariance[None, :, None]),
        "windows": (WINDOW.split(), windows[None, :, None]),
    }
    return band_dataset(variables, [spectrum], edges, noise="removed")

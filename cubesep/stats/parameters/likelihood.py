"""The correlated Gaussian likelihood of one spectrum's band powers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import solve_triangular

from cubesep.errors import InputError, unknown_name
from cubesep.stats.spectra.bands import NOISE_INCLUDED
from cubesep.stats.spectra.pseudo import SPECTRA

THEORY = SPECTRA[:4]
_PIVOT = 1000


class Likelihood(NamedTuple):
    """Whitened, so that χ² = |data − windows · D_ℓ − amplitude × template|²."""

    data: np.ndarray  # (band)
    windows: np.ndarray  # (band, [TT, EE, BB, TE], multipole)
    template: np.ndarray  # (band)

    def residuals(self, spectra: np.ndarray, amplitude: np.ndarray | float) -> np.ndarray:
        """(..., band), for D_ℓ (..., [TT, EE, BB, TE], multipole)."""
        return (
            self.data
            - np.tensordot(spectra, self.windows, ((-2, -1), (1, 2)))
            - np.multiply.outer(amplitude, self.template)
        )


def chosen_bands(spectra: xr.Dataset, name: str, lmin: int, lmax: int | None) -> np.ndarray:
    """The bands that lie wholly in the range, of spectra that can be fitted. Nothing is computed."""
    if not isinstance(spectra, xr.Dataset) or not {"dl", "covariance", "windows"} <= set(spectra):
        raise InputError("parameters takes band powers, as PowerSpectra().run or spectra_from_arrays gives")
    if spectra.attrs.get("noise") == NOISE_INCLUDED:
        raise InputError(
            "parameters: these spectra include noise, which would bias the fit; "
            "give the maps a pair of splits, such as hm1 and hm2, or a noise ensemble"
        )
    if name not in spectra["spectrum"].values:
        raise unknown_name("spectrum", name, spectra["spectrum"].values)
    limit = int(spectra["ell_max"].values[-1])
    if (lmax := lmax or limit) > limit:
        raise InputError(f"parameters: ℓ = {lmax} is beyond the spectra's band limit, ℓ = {limit}; lower it")
    return np.flatnonzero((spectra["ell_min"].values >= lmin) & (spectra["ell_max"].values <= lmax))


def has_template(name: str, template: xr.Dataset) -> bool:
    """Only TT has a template of its own: the simulations say little of polarized sources."""
    return name == "TT" and "extragalactic" in template


def likelihood_parts(spectra: xr.Dataset, name: str, bands: np.ndarray, template: xr.Dataset) -> list[xr.DataArray]:
    """What `whitened` takes, lazily if the spectra are lazy."""
    own = spectra.sel(spectrum=name, spectrum_2=name).isel(ell=bands, ell_2=bands)
    if not has_template(name, template):
        shape = own["windows"].sel(true_spectrum=name) @ (own["multipole"] / _PIVOT) ** 2
    elif np.isin(own["ell"], template["ell"]).all():
        shape = template["extragalactic"].sel(spectrum=name, ell=own["ell"].values)
    else:
        raise InputError("parameters: the template's bands differ from the spectra's; give both the same edges")
    return [own["dl"], own["covariance"], own["windows"].reindex(true_spectrum=list(THEORY), fill_value=0), shape]


def whitened(dl: np.ndarray, covariance: np.ndarray, windows: np.ndarray, template: np.ndarray) -> Likelihood:
    if not np.isfinite(dl).all():
        raise InputError("parameters: the high-pass filter has removed some of these bands; raise lmin")
    try:
        whitening = solve_triangular(np.linalg.cholesky(covariance), np.eye(dl.size), lower=True)
    except (np.linalg.LinAlgError, ValueError):
        raise InputError("parameters: the band powers' covariance is not positive definite; widen the bands") from None
    return Likelihood(whitening @ dl, np.tensordot(whitening, windows, 1), whitening @ template)

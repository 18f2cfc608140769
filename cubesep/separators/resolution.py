"""The resolution of a separator's output, where the user has not chosen it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from cubesep.errors import InputError
from cubesep.sphere.healpix import pixel_arcmin
from cubesep.sphere.windows import gaussian_transfer
from cubesep.theory.spectra import fiducial_spectra

FAINTEST_BEAM = 1e-4  # below this, a channel holds more rounding error than sky
_FAINTEST_OUTPUT = 1e-3
_NEGLIGIBLE_VARIANCE = 1e-4
_HIGHEST_CMB_GHZ = 300


class Resolution(NamedTuple):
    nside: int
    fwhm_arcmin: float
    lmax: int

    @property
    def transfer(self) -> np.ndarray:
        """What the output carries. A sky's monopole and dipole are not the CMB's, so they are left out."""
        return gaussian_transfer(self.fwhm_arcmin, self.nside, self.lmax) * (np.arange(self.lmax + 1) >= 2)


def last_above(window: np.ndarray, floor: np.ndarray | float) -> int:
    """The multipole before the first at which any row of a window falls below `floor`."""
    below = np.flatnonzero(np.atleast_2d(window - floor).min(axis=0)[2:] < 0)
    return int(below[0]) + 1 if below.size else window.shape[-1] - 1


def choose_resolution(
    cubes: Mapping[str, xr.Dataset], nside: int | None, fwhm_arcmin: float | None, lmax: int | None
) -> Resolution:
    native = max(cube.attrs["nside"] for cube in cubes.values())
    nside = nside or native
    sampled = min(nside, native)
    if fwhm_arcmin is None:
        widths = [cube.attrs["fwhm_arcmin"] for cube in cubes.values() if cube.attrs["freq_ghz"] < _HIGHEST_CMB_GHZ]
        fwhm_arcmin = round(max(min(widths, default=0), 2 * pixel_arcmin(sampled)), 2)
    if lmax is None:
        lmax = _default_lmax(sampled, fwhm_arcmin)
    elif lmax >= 3 * native:
        raise InputError(f"lmax {lmax} is more than maps of Nside {native} hold: use {3 * native - 1} or less")
    reach = max(last_above(cube["transfer"].values, FAINTEST_BEAM) for cube in cubes.values())
    return Resolution(nside, fwhm_arcmin, max(2, min(lmax, reach, 3 * nside - 1)))


def _default_lmax(nside: int, fwhm_arcmin: float) -> int:
    """2 Nside, where transforms are cheapest; 2.5 Nside if the CMB matters beyond; less if the beam is gone sooner."""
    transfer = gaussian_transfer(fwhm_arcmin, nside, 3 * nside)[0]
    variance = (2 * np.arange(transfer.size) + 1) * fiducial_spectra(3 * nside)[0] * transfer**2
    beyond = variance[2 * nside + 1 :].sum() > _NEGLIGIBLE_VARIANCE * variance.sum()
    return min(last_above(transfer, _FAINTEST_OUTPUT), 5 * nside // 2 if beyond else 2 * nside)

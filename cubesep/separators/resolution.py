"""How far in ℓ each channel can be used, and the resolution of a separator's output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from cubesep.errors import InputError
from cubesep.sphere.healpix import pixel_arcmin
from cubesep.sphere.windows import cut_or_padded, gaussian_transfer, high_pass, last_above
from cubesep.theory.spectra import fiducial_spectra

FAINTEST_BEAM = 1e-4  # below this, a channel holds more rounding error than sky
_FAINTEST_RELATIVE_BEAM = 1e-3
_FAINTEST_OUTPUT = 1e-3
_LARGEST_SHARPENING = 30
_LARGEST_CUT_BEAM = 0.1
_NEGLIGIBLE_VARIANCE = 1e-4
_CMB_GHZ = (50, 260)


class Resolution(NamedTuple):
    nside: int
    fwhm_arcmin: float
    lmax: int
    high_pass: tuple[int, ...] = ()

    @property
    def unfiltered(self) -> np.ndarray:
        """The beam and pixel window. A sky's monopole and dipole are not the CMB's, so they are left out."""
        return gaussian_transfer(self.fwhm_arcmin, self.nside, self.lmax) * (np.arange(self.lmax + 1) >= 2)

    @property
    def transfer(self) -> np.ndarray:
        """What the output carries."""
        return self.unfiltered * high_pass(self.high_pass, self.lmax)

    @classmethod
    def of(cls, solution: xr.Dataset) -> Resolution:
        nside, fwhm_arcmin, lmax, ells = (solution.attrs[name] for name in cls._fields)
        return cls(nside, fwhm_arcmin, lmax, tuple(ells))


def cmb_channels(cubes: Mapping[str, xr.Dataset], field: int) -> dict[str, xr.Dataset]:
    """Those near the foreground minimum, or else the nearest. The others only help to clean them."""
    held = {name: cube for name, cube in cubes.items() if field < cube.sizes["field"]}
    nearest = min(held, key=lambda name: abs(math.log(held[name].attrs["freq_ghz"] / 100)))
    return {
        name: cube
        for name, cube in held.items()
        if _CMB_GHZ[0] <= cube.attrs["freq_ghz"] <= _CMB_GHZ[1] or name == nearest
    }


def _usable_transfers(cubes: Mapping[str, xr.Dataset], field: int) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's transfer function as far as it is well sampled, and the best of the CMB channels'."""
    cmb = cmb_channels(cubes, field)
    finest = max(cube.attrs["nside"] for cube in cmb.values())
    transfers = np.zeros((len(cubes), 3 * finest))
    for row, cube in zip(transfers, cubes.values(), strict=True):
        if field < cube.sizes["field"]:
            # Beyond 2 Nside a coarse channel is aliased, and finer ones can take its place.
            sampled = None if cube.attrs["nside"] >= finest else 2 * cube.attrs["nside"] + 1
            row[:] = cut_or_padded(cube["transfer"].values[field, :sampled], row.size - 1)
    return transfers, transfers[[name in cmb for name in cubes]].max(axis=0)


def channel_reach(cubes: Mapping[str, xr.Dataset], field: int, faintest: float = _FAINTEST_RELATIVE_BEAM) -> np.ndarray:
    """The last multipole at which each channel's beam can safely be undone, or −1 if it lacks the field."""
    transfers, best = _usable_transfers(cubes, field)
    floor = np.maximum(FAINTEST_BEAM, faintest * best)
    return np.array([last_above(row, floor) if row.any() else -1 for row in transfers])


def shared_lmax(cube: xr.Dataset, wanted: int, output_lmax: int) -> int:
    """How far to transform a channel of which a method wants less: the same for all methods, which then share it."""
    sampled = 2 * cube.attrs["nside"]
    most = min(output_lmax, last_above(cube["transfer"].values[0], _FAINTEST_RELATIVE_BEAM))
    return max(wanted, most if wanted > sampled else min(most, sampled))


def choose_resolution(
    cubes: Mapping[str, xr.Dataset], fields: int, nside: int | None, fwhm_arcmin: float | None, lmax: int | None
) -> Resolution:
    """What the user has not chosen follows from the CMB channels, however sharp the others are."""
    cmb = cmb_channels(cubes, 0).values()
    native = max(cube.attrs["nside"] for cube in cmb)
    nside = nside or native
    sampled = min(nside, native)
    if fwhm_arcmin is None:
        fwhm_arcmin = round(max(min(cube.attrs["fwhm_arcmin"] for cube in cmb), 2 * pixel_arcmin(sampled)), 2)
    if lmax is not None and lmax >= 3 * native:
        raise InputError(f"lmax {lmax} is more than maps of Nside {native} hold: use {3 * native - 1} or less")
    wanted = min(lmax or _default_lmax(sampled, fwhm_arcmin), 3 * nside - 1)
    output = gaussian_transfer(fwhm_arcmin, nside, 3 * native - 1)[0]
    reach = min(_separable_lmax(cubes, field, output) for field in range(fields))
    if reach < min(wanted, 2 * sampled) and output[reach] > _LARGEST_CUT_BEAM:
        raise InputError(
            f"a {fwhm_arcmin:g}′ map needs multipoles beyond ℓ = {reach}, "
            "where the beams or pixels leave too few channels "
            f"to separate the CMB{' in every field' * (fields > 1)}: widen fwhm_arcmin, or set lmax to {reach} or less"
        )
    return Resolution(nside, fwhm_arcmin, max(2, min(wanted, reach)))


def _separable_lmax(cubes: Mapping[str, xr.Dataset], field: int, output: np.ndarray) -> int:
    """As far as a CMB channel resolves the output, and a channel at another frequency is there to clean it."""
    best = _usable_transfers(cubes, field)[1]
    by_freq: dict[float, int] = {}
    for cube, reach in zip(cubes.values(), channel_reach(cubes, field).tolist(), strict=True):
        by_freq[cube.attrs["freq_ghz"]] = max(reach, by_freq.get(cube.attrs["freq_ghz"], -1))
    resolved = last_above(best, np.maximum(FAINTEST_BEAM, cut_or_padded(output, best.size - 1) / _LARGEST_SHARPENING))
    return min(resolved, sorted(by_freq.values())[-2])


def _default_lmax(nside: int, fwhm_arcmin: float) -> int:
    """2 Nside, where transforms are cheapest; 2.5 Nside if the CMB matters beyond; less if the beam is gone sooner."""
    transfer = gaussian_transfer(fwhm_arcmin, nside, 3 * nside)[0]
    variance = (2 * np.arange(transfer.size) + 1) * fiducial_spectra(3 * nside)[0] * transfer**2
    beyond = variance[2 * nside + 1 :].sum() > _NEGLIGIBLE_VARIANCE * variance.sum()
    return min(last_above(transfer, _FAINTEST_OUTPUT), 5 * nside // 2 if beyond else 2 * nside)

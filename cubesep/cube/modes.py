"""E and B maps (Section 3.2)."""

from __future__ import annotations

import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, shared_value, task
from cubesep.cube.masks import own_masks
from cubesep.cube.resolution import downgrade_of, downgraded
from cubesep.cube.schema import as_cube, on_healpix, validate
from cubesep.errors import InputError
from cubesep.sphere.constrained import constrained_fill, wiener_filter, with_measured_noise
from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.footprint import cut, has_data, own_footprints
from cubesep.sphere.healpix import analyse, npix_of, nside_of, synthesize
from cubesep.sphere.masks import check_enough_sky
from cubesep.theory.spectra import Cosmology, fiducial_spectra

_IN_PIXEL_SPACE = ("commander", "sevem")
_UNMODELLED_SHARE, _ITERATIONS = 0.1, 20  # a tighter fit would take the edge's errors for sky


def eb_maps(
    cube: xr.Dataset,
    nside: int | None = None,
    fwhm_arcmin: float | None = None,
    *,
    fill: bool | None = None,
    cosmology: Cosmology | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Scalar `maps` (..., field, cell) of E and B, from Q and U on the whole sky, at the cube's or a lower Nside.

    With `fill`, what the P mask leaves out is first replaced by a constrained realization. By default that is done for
    Commander's and SEVEM's skies, whose residuals in the plane would spread, and never for an ensemble.
    Any map that is zero outside a footprint is first continued by its Wiener filter, which keeps E out of B.
    """
    validate(cube := as_cube(cube), "the cube", any_unit=True)
    if cube.sizes["stokes"] < 3:
        raise InputError("E and B maps need Q and U, but these maps hold only I")
    if fill and "mask" not in cube:
        raise InputError("eb_maps can fill only a sky that has a mask: leave `fill` out for an ensemble")
    step = downgrade_of(cube, nside or cube.attrs["nside"], fwhm_arcmin, who="eb_maps")
    squared = cube["transfer"].values[1:] ** 2
    fiducial = fiducial_spectra(cube.sizes["ell"] - 1)[1:3] * squared
    maps = map_rows(_continued, (2, cube.sizes["cell"]), np.float32, as_lazy(cube["maps"])[..., 1:, :], signal=fiducial)
    if "mask" in cube and (cube.attrs.get("method") in _IN_PIXEL_SPACE if fill is None else fill):
        signal = (cosmology or Cosmology()).spectra(cube.sizes["ell"] - 1).lensed[1:3] * squared
        maps = map_rows(
            _filled,
            maps.shape[-2:],
            np.float32,
            maps,
            as_lazy(cube["maps"]),
            task(check_enough_sky, own_masks(cube, 3)),
            signal=signal,
            seed=seed,
        )
    scalars = map_rows(_scalars, (2, npix_of(step.nside)), np.float32, maps, as_lazy(cube["maps"]), shared_value(step))
    result = downgraded(cube, step).drop_dims("stokes").isel(field=slice(1, 3))
    result["maps"] = ((*cube["maps"].dims[:-2], "field", "cell"), scalars, dict(cube["maps"].attrs))
    return on_healpix(result, cube.attrs["frame"])


def _continued(maps: np.ndarray, *, signal: np.ndarray) -> np.ndarray:
    result = maps
    for index in np.ndindex(maps.shape[:-2]):
        if (seen := has_data(maps[index])).all() or not seen.any():
            continue
        weight = seen / np.float32(_UNMODELLED_SHARE * np.mean(maps[index][:, seen] ** 2))
        solved = wiener_filter(
            maps[index], weight, with_measured_noise(maps[index], seen, signal), most_iterations=_ITERATIONS
        )
        result = maps.copy() if result is maps else result
        result[index] = np.where(seen, maps[index], synthesize(solved.alm, nside_of(seen.size)))
    return result


def _filled(maps: np.ndarray, as_given: np.ndarray, masks: np.ndarray, *, signal: np.ndarray, seed: int) -> np.ndarray:
    filled, footprint = np.empty_like(maps), own_footprints(as_given)[1]
    kept = masks[1] if footprint is None else masks[1] | ~footprint  # the outside is continued already
    for index in np.ndindex(maps.shape[:-2]):
        spectrum = with_measured_noise(maps[index], masks[1], signal)
        filled[index] = constrained_fill(maps[index], kept, spectrum, np.random.default_rng(seed))[0]
    return filled


def _scalars(maps: np.ndarray, as_given: np.ndarray, step: Downgrade) -> np.ndarray:
    scalars = synthesize(step.harmonics(analyse(maps, step.lmax))[..., None, :], step.nside)[..., 0, :]
    return cut(scalars, own_footprints(as_given)[1:])

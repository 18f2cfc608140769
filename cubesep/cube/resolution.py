"""Cubes at a lower resolution, by Eq. 1. A filter that a cube carries stays in its maps and its transfer function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, shared_value, task
from cubesep.cube.masks import own_masks, with_masks
from cubesep.cube.schema import as_cube, common_frame, leading_labels, map_cube, validate
from cubesep.errors import InputError
from cubesep.options import MAX_NSIDE
from cubesep.sphere import windows
from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.footprint import cached_extender, cut, extend_all, own_footprints
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.windows import gaussian_transfer, pixel_window, ratio, sigma_radians

_FWHM_TIMES_NSIDE = 10240  # the standard resolutions: 10′ at Nside 1024
_FAINTEST_BEAM = 1e-6  # below, float32 maps hold only rounding
_KEPT_ATTRS = ("method", "label", "component", "target", "unit", "lensed")


def fwhm_of(cube: xr.Dataset) -> float:
    return float(cube.attrs.get("fwhm_arcmin", 0.0))


def filter_of(cube: xr.Dataset) -> np.ndarray:
    """What (field, ell) a cube carries besides its beam: zero where it holds nothing, and any filter on E and B."""
    transfer = cube["transfer"].values
    pixel = pixel_window(cube.attrs["nside"], transfer.shape[1] - 1)[: len(transfer)]
    spin = np.exp(np.array([[0], [2], [2]])[: len(transfer)] * sigma_radians(fwhm_of(cube)) ** 2)
    return ratio(transfer, transfer[0] * spin * ratio(pixel, pixel[0])) * (transfer[0] > _FAINTEST_BEAM)


def is_high_passed(cube: xr.Dataset) -> bool:
    return bool(filter_of(cube)[-1, 2] < 0.9)


def downgrade_of(
    cube: xr.Dataset,
    nside: int,
    fwhm_arcmin: float | None = None,
    high_pass: Sequence[int] = (),
    who: str = "downgrade",
) -> Downgrade:
    """The default beam is the standard one of a lower Nside, but never narrower than the cube's."""
    native, own, transfer = cube.attrs["nside"], fwhm_of(cube), cube["transfer"].values
    if nside not in [1 << power for power in range(1, MAX_NSIDE.bit_length())] or nside > native:
        raise InputError(f"{who}: Nside must be a power of two up to the map's {native}, not {nside}; lower it")
    fwhm = float(max(own, _FWHM_TIMES_NSIDE / nside * (nside < native)) if fwhm_arcmin is None else fwhm_arcmin)
    if not own <= fwhm < np.inf:
        raise InputError(f"{who}: a map with a {own:g}′ beam cannot be sharpened to {fwhm:g}′; widen fwhm_arcmin")
    if (nside, fwhm) != (native, own):
        lmax = min(3 * nside, transfer.shape[1]) - 1
        transfer = gaussian_transfer(fwhm, nside, lmax)[: len(transfer)] * filter_of(cube)[:, : lmax + 1]
        if cube.attrs.get("target") == "foreground":  # it fades out with its last band
            transfer = np.minimum(transfer, cube["transfer"].values[:, : lmax + 1])
    if len(high_pass):
        if len(high_pass) != 2 or not 0 <= high_pass[0] < high_pass[1] < transfer.shape[1]:
            raise InputError(f"{who}: high_pass must be two rising multipoles up to {transfer.shape[1] - 1}")
        transfer = transfer * windows.high_pass(high_pass, transfer.shape[1] - 1)[: len(transfer)]
    return Downgrade(native, own, cube["transfer"].values, nside, fwhm, transfer)


def downgrade(
    cube: xr.Dataset, nside: int, fwhm_arcmin: float | None = None, *, high_pass: Sequence[int] = ()
) -> xr.Dataset:
    """A sky with its splits and masks, or an ensemble, at a lower resolution. Lazy.

    The beam is 10,240′ / Nside by default, or the cube's own if that is wider. `high_pass` is Eq. 2, on E and B.
    """
    validate(cube := as_cube(cube), "the cube", any_unit=True)
    return downgraded(cube, downgrade_of(cube, nside, fwhm_arcmin, high_pass))


def downgraded(cube: xr.Dataset, step: Downgrade) -> xr.Dataset:
    shared, cells, stokes = shared_value(step), npix_of(step.nside), cube.sizes["stokes"]
    maps = map_rows(
        _downgraded_maps, (stokes, cells), np.float32, as_lazy(cube["maps"]), shared, is_cleaned="method" in cube.attrs
    )
    attrs = {name: cube.attrs[name] for name in _KEPT_ATTRS if name in cube.attrs}
    attrs |= {"fwhm_arcmin": step.fwhm_arcmin, "lmax": step.lmax}
    result = map_cube(maps, leading_labels(cube), step.transfer, cube.attrs["frame"], **attrs)
    return with_masks(result, task(Downgrade.masks, shared, own_masks(cube, stokes))) if "mask" in cube else result


def _downgraded_maps(maps: np.ndarray, step: Downgrade, *, is_cleaned: bool) -> np.ndarray:
    """A cleaned map's zeros are a footprint, whose edge must not be smoothed. A template's may be an empty sky."""
    footprints = own_footprints(maps) if is_cleaned and step.changes_maps else []
    extenders = [None if one is None else cached_extender(one) for one in footprints]
    result = cut(step.maps(extend_all(maps, extenders)), footprints)
    if step.changes_maps and not np.isfinite(result[..., 0]).all():
        raise InputError("a map with a large unobserved area cannot change its resolution: fill it, and give a mask")
    return result


def alike(
    cubes: Mapping[str, xr.Dataset], nside: int | None = None, fwhm_arcmin: float | None = None, who: str = "downgrade"
) -> dict[str, xr.Dataset]:
    """Cubes with one Nside and one transfer function: by default the best that all of them can reach."""
    for label, cube in cubes.items():
        validate(cube, label)
    common_frame({label: cube.attrs["frame"] for label, cube in cubes.items()})
    nside = nside or min(cube.attrs["nside"] for cube in cubes.values())
    if fwhm_arcmin is None:
        is_lower = nside < min(cube.attrs["nside"] for cube in cubes.values())
        fwhm_arcmin = max(*map(fwhm_of, cubes.values()), _FWHM_TIMES_NSIDE / nside * is_lower)
    steps = [downgrade_of(cube, nside, fwhm_arcmin, who=who) for cube in cubes.values()]
    size = min(step.lmax for step in steps) + 1
    least = np.array(
        [
            np.min([one.transfer[f, :size] for one in steps if f < len(one.transfer)] or [np.zeros(size)], axis=0)
            for f in range(3)
        ]
    )
    return {
        label: downgraded(cube, replace(step, transfer=least[: len(step.transfer)]))
        for (label, cube), step in zip(cubes.items(), steps, strict=True)
    }

"""Skies and ensembles from arrays in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import batch_size, held, map_rows, whole_block
from cubesep.cube.masks import analysis_masks, with_masks
from cubesep.cube.schema import (
    FRAMES,
    SPLITS,
    UNIT,
    as_tree,
    channel_cube,
    channels_of,
    leading_labels,
    map_cube,
    validate,
    with_observed,
)
from cubesep.cube.standard import standardize
from cubesep.errors import InputError, unknown_name
from cubesep.instrument.channel import Channel
from cubesep.instrument.presets import as_channels
from cubesep.instrument.units import parse_unit
from cubesep.sphere import windows
from cubesep.sphere.healpix import checked_nside

CMB_GHZ = 100.0  # a cleaned map has no frequency, but a channel needs one


def sky_from_arrays(
    maps: Mapping[str, Any],
    channels: str | Iterable[Channel] | Mapping[str, Channel],
    *,
    unit: str | Mapping[str, str] = UNIT,
    nested: bool = False,
    convention: str = "COSMO",
    frame: str = "galactic",
) -> xr.DataTree:
    """A lazy sky from copies of HEALPix arrays, with no files.

    `maps` gives each channel's I (cell) or I, Q, U (3, cell), alone or as `{"full": ..., "hm1": ..., "hm2": ...}`.
    `channels` is a preset's name or `Channel` objects.

    >>> sky = sky_from_arrays({"V": np.ones(48), "W": np.ones((3, 192))}, "wmap9", unit="mK")
    >>> sky["W"]["maps"].shape, float(sky["V"]["maps"].mean())
    ((1, 3, 192), 1000.0)
    """
    if frame not in FRAMES:
        raise unknown_name("frame", frame, FRAMES)
    maps, cubes = {str(name): values for name, values in maps.items()}, []
    for name, channel, microkelvin in _scaled_channels(maps, channels, unit):
        splits = _by_split(maps[name], name)
        arrays = [_as_stokes(np.asanyarray(values), name, 0, channel) for values in splits.values()]
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"channel {name}: its splits differ in Nside or in Stokes parameters")
        standard = [standardize(array, microkelvin, nested=nested, iau=_is_iau(convention)) for array in arrays]
        values, observed = map(held, zip(*standard, strict=True))
        cubes.append(with_observed(channel_cube(channel, values, {"split": list(splits)}, frame), observed))
    return as_tree(cubes)


def ensemble_from_arrays(
    maps: Mapping[str, Any],
    like: xr.DataTree,
    *,
    unit: str = UNIT,
    nested: bool = False,
    convention: str = "COSMO",
) -> xr.DataTree:
    """A lazy ensemble with the channels and beams of the sky `like`.

    `maps` gives each channel's numpy or Dask array (realization, cell) or (realization, 3, cell), in a
    thermodynamic unit.
    """
    skies, parsed = channels_of(like), parse_unit(unit)
    if parsed.kind != "cmb":
        raise InputError(f"an ensemble's arrays must be in K, mK or uK CMB, not {unit}")
    arrays = {str(name): _as_stokes(values, name, 1) for name, values in maps.items()}
    batch = batch_size(array[0].size for array in arrays.values())
    form = {"microkelvin": 1e6 * parsed.scale, "nested": nested, "iau": _is_iau(convention)}
    cubes = []
    for name, array in arrays.items():
        if name not in skies:
            raise unknown_name("channel", name, skies)
        sky = skies[name].drop_vars(
            ["maps", "observed", "variance", "split", "mask_field", "stokes_pair"], errors="ignore"
        )
        if array.shape[-1] != skies[name].sizes["cell"] or array.shape[-2] > sky.sizes["stokes"]:
            raise InputError(f"channel {name}: the ensemble must have the sky's Nside, and no more Stokes parameters")
        lazy = map_rows(_standard_maps, array.shape[1:], np.float32, da.asarray(array).rechunk({0: batch}), **form)
        sky = sky.isel(stokes=slice(array.shape[1]), field=slice(array.shape[1]))
        sky["maps"] = (("realization", "stokes", "cell"), lazy, skies[name]["maps"].attrs)
        cubes.append(sky.assign_coords(realization=np.arange(len(array))))
    return as_tree(cubes)


def cmb_from_arrays(
    maps: Any,
    fwhm_arcmin: float,
    *,
    mask: Any = None,
    high_pass: Sequence[int] = (),
    pixel_window: bool = True,
    **form: Any,
) -> xr.Dataset:
    """Anyone's CMB map, or a template, as a cube that the analyses take.

    `maps` and `form` (unit, nested, convention, frame) are as for one channel of `sky_from_arrays`. `mask` is one RING
    map, or one for each of T and P. `high_pass` is the filter of Eq. 2 that Q and U already carry.

    >>> cmb_from_arrays(np.ones((3, 192)), 1800)["mask"].shape
    (2, 192)
    """
    channel = Channel("cmb", CMB_GHZ, fwhm_arcmin, pixel_window=pixel_window)
    return as_cmb(sky_from_arrays({"cmb": maps}, [channel], **form)["cmb"].to_dataset(), high_pass, mask)


def cmb_ensemble_from_arrays(maps: Any, like: xr.Dataset, **form: Any) -> xr.Dataset:
    """A lazy ensemble with the beam and filter of the CMB map `like`. See `ensemble_from_arrays`."""
    validate(like, "like")
    sky = as_tree([like.drop_vars("mask", errors="ignore").assign_attrs(channel="cmb")])
    cube = ensemble_from_arrays({"cmb": maps}, sky, **form)["cmb"].to_dataset()
    return cube.assign(maps=cube["maps"].copy(data=_zero_outside(cube["maps"].data)))


def as_cmb(cube: xr.Dataset, high_pass: Sequence[int] = (), mask: Any = None) -> xr.Dataset:
    """One channel's cube as a cleaned map. A sky's mask is the given one, less the pixels that any split lacks."""
    if len(high_pass) and not (len(high_pass) == 2 and 0 <= high_pass[0] < high_pass[1] < cube.sizes["ell"]):
        raise InputError(f"high_pass must be two rising multipoles up to {cube.sizes['ell'] - 1}")
    transfer = cube["transfer"].values * windows.high_pass(high_pass, cube.sizes["ell"] - 1)[: cube.sizes["field"]]
    attrs = {"method": "external", "fwhm_arcmin": float(cube.attrs["fwhm_arcmin"]), "lmax": cube.sizes["ell"] - 1}
    result = map_cube(_zero_outside(cube["maps"].data), leading_labels(cube), transfer, cube.attrs["frame"], **attrs)
    if "realization" in cube.dims:
        return result
    if "observed" in cube:
        result = with_masks(result, whole_block(da.asarray(cube["observed"].data != 0).all(axis=0)))
    return with_masks(result, analysis_masks(result, mask, cube.sizes["stokes"]))


def _zero_outside(maps: Any) -> Any:
    """A footprint's NaN would spread through any change of resolution. The sky's mask leaves those pixels out."""
    return np.where(np.isnan(maps), np.float32(0), maps)


def _standard_maps(batch: np.ndarray, **form: Any) -> np.ndarray:
    return np.stack([standardize(values, **form)[0] for values in batch])


def _scaled_channels(
    names: Iterable[str], channels: str | Iterable[Channel] | Mapping[str, Channel], unit: str | Mapping[str, str]
) -> Iterable[tuple[str, Channel, float]]:
    known = as_channels(channels)
    for name in names:
        if name not in known:
            raise unknown_name("channel", str(name), known)
        if not isinstance(unit, str) and name not in unit:
            raise InputError(f"channel {name} has no entry in `unit`")
        yield name, known[name], known[name].microkelvin_per(parse_unit(unit if isinstance(unit, str) else unit[name]))


def _by_split(values: Any, name: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        return {"full": values}
    for split in values:
        if split not in SPLITS:
            raise unknown_name(f"split of channel {name}", split, SPLITS)
    return {split: values[split] for split in SPLITS if split in values}


def _as_stokes(values: Any, name: str, leading: int, channel: Channel | None = None) -> Any:
    values = values if isinstance(values, da.Array) else np.asanyarray(values)
    if values.ndim == leading + 1:
        values = values[..., None, :]
    if values.ndim != leading + 2 or values.shape[-2] not in (1, 3):
        raise InputError(f"channel {name}: an array of shape {values.shape} is neither I nor I, Q, U maps")
    checked_nside(values.shape[-1], f"channel {name}")
    return values if channel is None or channel.polarized else values[:1]


def _is_iau(convention: str) -> bool:
    if convention.upper() not in ("COSMO", "IAU"):
        raise unknown_name("polarization convention", convention, ["COSMO", "IAU"])
    return convention.upper() == "IAU"

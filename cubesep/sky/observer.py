"""A channel as the simulator sees through it: described by the user, or taken from real maps."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, task, whole_block
from cubesep.cube.schema import FRAMES, channel_cube, channel_of, channels_of, split_maps
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.errors import InputError
from cubesep.instrument.channel import Channel, Noise
from cubesep.sky.noise import from_depths, from_variance, knee_shape
from cubesep.sky.noise_estimate import from_channels, from_half_difference
from cubesep.sphere.healpix import checked_nside


@dataclass(frozen=True, eq=False)
class Observer:
    channel: Channel
    nside: int
    stokes: int
    splits: Sequence[str]
    frame: str
    noise: Any  # a delayed NoiseModel, or None if nothing is known of the noise

    @property
    def transfer(self) -> np.ndarray:
        return self.channel.transfer(self.nside, 3 * self.nside - 1)[: self.stokes]

    def cube(self, maps: da.Array, **leading: Sequence[Any]) -> xr.Dataset:
        return channel_cube(self.channel, maps, leading, self.frame)

    def noise_model(self) -> Any:
        if self.noise is None:
            raise InputError(f"channel {self.channel.name} has no noise to simulate: give depth_uk_arcmin or variance")
        return self.noise


def described(channel: Channel, nside: int, stokes: int, splits: Sequence[str], noise: Noise) -> Observer:
    return Observer(channel, nside, stokes, splits, FRAMES[0], _stated_noise(noise, nside, stokes, FRAMES[0]))


def matching(sky: xr.DataTree, polarization: bool, stated: Mapping[str, Noise]) -> list[Observer]:
    """The channels of real maps. Their noise is as stated; or else from their splits, variances or differences."""
    cubes = dict(sorted(channels_of(sky).items(), key=lambda item: (item[1].attrs["freq_ghz"], item[0])))
    if not polarization:
        cubes = {name: cube.isel(stokes=[0], field=[0]) for name, cube in cubes.items()}
    transfers = [cube["transfer"].values for cube in cubes.values()]
    observers = []
    for position, (name, cube) in enumerate(cubes.items()):
        nside, stokes, own = cube.attrs["nside"], cube.sizes["stokes"], stated.get(name, Noise())
        variance = cube["variance"].data if "variance" in cube else None
        noise = _stated_noise(own, nside, stokes, cube.attrs["frame"])
        if noise is None and (pairs := pairs_of(cube)):
            noise = task(from_half_difference, whole_block(as_lazy(half_difference(cube, pairs[0]))), _whole(variance))
        elif noise is None and variance is not None:
            noise = _stated_noise(own._replace(variance=variance), nside, stokes, cube.attrs["frame"])
        elif noise is None and len(cubes) > 1:
            maps = [whole_block(as_lazy(split_maps(one))) for one in cubes.values()]
            noise = task(operator.getitem, task(from_channels, maps, transfers), position)
        splits = cube["split"].values.tolist() if "split" in cube.dims else ["full"]
        observers.append(Observer(channel_of(cube), nside, stokes, splits, cube.attrs["frame"], noise))
    return observers


def _stated_noise(noise: Noise, nside: int, stokes: int, frame: str) -> Any:
    shape = knee_shape(noise.ell_knee, noise.knee_slope, nside, stokes)
    if noise.variance is not None:
        return task(from_variance, _whole(noise.variance), nside, stokes, shape)
    if noise.depth_uk_arcmin is not None:
        return task(from_depths, noise.depth_uk_arcmin, noise.pol_depth_uk_arcmin, nside, stokes, shape, frame)
    return None


def _whole(variance: Any) -> Any:
    if variance is None:
        return None
    values = da.atleast_2d(da.asarray(variance.data if isinstance(variance, xr.DataArray) else variance))
    if values.ndim != 2 or len(values) not in (1, 3, 6):
        raise InputError(f"a variance of shape {values.shape} is not II; II, QQ, UU; or II, IQ, IU, QQ, QU, UU maps")
    checked_nside(values.shape[1], "a variance map")
    return whole_block(values.astype(np.float32))

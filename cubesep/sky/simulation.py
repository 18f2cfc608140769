"""Lazy cubes of a simulated sky and of its CMB and noise ensembles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from pydantic import Field

from cubesep.cube.lazy import batch_size, batches, from_blocks, task
from cubesep.cube.schema import FRAMES, SPLITS, as_tree, channel_cube, map_cube, with_observed
from cubesep.errors import InputError, unknown_name
from cubesep.instrument.channel import Channel
from cubesep.instrument.presets import as_channels
from cubesep.options import Listed, Nside, Options
from cubesep.sky.cmb import draw_cmb
from cubesep.sky.foregrounds import Foregrounds, draw_foregrounds
from cubesep.sky.noise import draw_noise, stokes_depths
from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import analyse, npix_of, nside_of, synthesize

Channels = str | Iterable[Channel] | Mapping[str, Channel]
ENSEMBLES = ("cmb", "noise")
_FIDUCIAL = "sky"  # the fiducial sky's place among the realizations' numbers


class Simulation(Options):
    """CMB, dust, synchrotron and noise, as an instrument sees them.

    >>> Simulation(nside=8, realizations=5).monte_carlo("noise", "wmap9")["W"]["maps"].shape
    (5, 3, 3, 768)
    """

    version: ClassVar[int] = 1

    nside: Nside | None = None
    realizations: int = Field(0, ge=0, le=1_000_000)
    seed: int = 0
    splits: Annotated[tuple[Literal["hm", "hr", "yr"], ...], Listed] = ("hm",)
    polarization: bool = True
    beam_scale: float = Field(1.0, gt=0)
    index_scatter: float = Field(0.05, ge=0, le=1)

    @property
    def split_names(self) -> list[str]:
        return [split for split in SPLITS if split == "full" or split[:-1] in self.splits]

    def observing(self, channels: Channels) -> list[Channel]:
        """The channels as they are simulated, each with its Nside, beam and Stokes parameters settled."""
        settled = []
        for channel in as_channels(channels).values():
            if not (nside := self.nside or channel.nside):
                raise InputError(f"channel {channel.name} has no resolution to simulate: give simulate.nside")
            channel = channel.widened(self.beam_scale)
            settled.append(channel.changed(nside=nside, polarized=channel.polarized and self.polarization))
        return settled

    def sky(self, channels: Channels) -> xr.DataTree:
        """The fiducial sky, with its splits."""
        observing = self.observing(channels)
        nside = max(_nside(channel) for channel in observing)
        return as_tree(self.sky_cube(channel, nside) for channel in observing)

    def monte_carlo(self, kind: str, channels: Channels, realizations: Iterable[int] | None = None) -> xr.DataTree:
        """An ensemble of "cmb" or of "noise", independent of the fiducial sky."""
        if kind not in ENSEMBLES:
            raise unknown_name("ensemble", kind, ENSEMBLES)
        numbers = [int(number) for number in (range(self.realizations) if realizations is None else realizations)]
        if not numbers:
            raise InputError("an ensemble needs realizations: give Simulation(realizations=N)")
        observing = self.observing(channels)
        batch = batch_size(_stokes(channel) * npix_of(_nside(channel)) for channel in observing)
        splits = self.split_names
        return as_tree(self.ensemble_cube(kind, channel, numbers, splits, batch, FRAMES[0]) for channel in observing)

    def true_cmb(self, like: xr.Dataset) -> xr.Dataset:
        """The fiducial sky's CMB, through the transfer function and on the pixels of the cube `like`."""
        transfer = like["transfer"].values
        maps = synthesize(draw_cmb(self.seed, _FIDUCIAL, transfer), like.attrs["nside"])
        return map_cube(maps, {}, transfer, like.attrs["frame"])

    def sky_cube(self, channel: Channel, foreground_nside: int) -> xr.Dataset:
        """The fiducial sky of one channel from `observing`."""
        stokes_depths(channel, 1)
        foregrounds = task(draw_foregrounds, self.seed, foreground_nside, self.index_scatter)
        signal = task(partial(_observe_signal, self.seed, channel), foregrounds)
        shape = (_stokes(channel), npix_of(_nside(channel)))
        noise = self._noise(channel, [[_FIDUCIAL]], self.split_names)[0]
        maps = noise + da.from_delayed(signal, shape, np.float32)
        observed = da.ones((len(maps), 1 + channel.polarized, shape[1]), dtype=bool, chunks=(1, -1, -1))
        return with_observed(channel_cube(channel, maps, {"split": self.split_names}, FRAMES[0]), observed)

    def ensemble_cube(
        self, kind: str, channel: Channel, numbers: Sequence[int], splits: Sequence[str], batch: int, frame: str
    ) -> xr.Dataset:
        """Realizations of one channel from `observing`."""
        groups = batches(numbers, batch)
        if kind == "noise":
            stokes_depths(channel, 1)
            leading = {"realization": numbers, "split": splits}
            return channel_cube(channel, self._noise(channel, groups, splits), leading, frame)
        observe = partial(_observe_cmb, self.seed, _transfer(channel), _nside(channel))
        chunks = (tuple(map(len, groups)), (_stokes(channel),), (npix_of(_nside(channel)),))
        maps = from_blocks(observe, lambda i, *_: groups[i], chunks, np.float32, f"cmb-{tokenize(observe, groups)}")
        return channel_cube(channel, maps, {"realization": numbers}, frame)

    def _noise(self, channel: Channel, groups: Sequence[Sequence[int | str]], splits: Sequence[str]) -> da.Array:
        # The beam and bandpass stay out of each task's arguments.
        observe = partial(_observe_noise, self.seed, channel.changed(beam=None, bandpass=None, fwhm_arcmin=0))
        chunks = (tuple(map(len, groups)), (1,) * len(splits), (_stokes(channel),), (npix_of(_nside(channel)),))
        name = f"noise-{tokenize(observe, groups, splits)}"
        return from_blocks(observe, lambda i, j, *_: (groups[i], splits[j]), chunks, np.float32, name)


def _nside(channel: Channel) -> int:
    assert channel.nside is not None, "the channel must come from Simulation.observing"
    return channel.nside


def _stokes(channel: Channel) -> int:
    return 3 if channel.polarized else 1


def _transfer(channel: Channel) -> np.ndarray:
    return channel.transfer(_nside(channel), 3 * _nside(channel) - 1)[: _stokes(channel)]


def _observe_signal(seed: int, channel: Channel, foregrounds: Foregrounds) -> np.ndarray:
    transfer = _transfer(channel)
    emission = foregrounds.seen_through(channel.band)[: len(transfer)]
    lmax = min(2 * nside_of(emission.shape[-1]), transfer.shape[-1] - 1)
    return synthesize(
        draw_cmb(seed, _FIDUCIAL, transfer) + filtered(analyse(emission, lmax), transfer), _nside(channel)
    )


def _observe_cmb(seed: int, transfer: np.ndarray, nside: int, numbers: Sequence[int]) -> np.ndarray:
    return synthesize(np.stack([draw_cmb(seed, number, transfer) for number in numbers]), nside)


def _observe_noise(seed: int, channel: Channel, block: tuple[Sequence[int | str], str]) -> np.ndarray:
    numbers, split = block
    return np.stack(
        [draw_noise(seed, number, channel, _nside(channel), _stokes(channel), [split]) for number in numbers]
    )

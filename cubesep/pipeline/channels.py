"""The channels of a run: the preset's, with the recipe's changes and its tables read in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from cubesep.cube.schema import channel_of
from cubesep.errors import InputError, unknown_name
from cubesep.formats.tables import read_bandpass, read_beam
from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.channel import Channel
from cubesep.instrument.presets import preset
from cubesep.pipeline.recipe import ChannelSettings, Recipe
from cubesep.store.records import digest

_OF_THE_NOISE = {"depth_uk_arcmin", "pol_depth_uk_arcmin", "ell_knee", "knee_slope"}
_FOR_ALL_CHANNELS = {"pixel_window", *_OF_THE_NOISE}
_SIMULATOR_ONLY = ("ell_knee", "knee_slope", "nside")


def channels_in(recipe: Recipe) -> dict[str, Channel]:
    published = preset(recipe.instrument) if recipe.instrument else {}
    known = list(dict.fromkeys([*published, *recipe.channels]))
    if not known:
        raise InputError("the recipe has no channels: give `instrument`, or `channels` with freq_ghz and fwhm_arcmin")
    for name, settings in recipe.channels.items():
        if name not in published and not (settings.freq_ghz or settings.bandpass):
            hint = f" ({unknown_name('channel', name, published)})" if published else ""
            raise InputError(f"channels.{name}: a new channel needs freq_ghz{hint}")
    return {name: _channel(name, recipe, published.get(name)) for name in _used(recipe, known)}


def channels_like(recipe: Recipe, cubes: Mapping[str, xr.Dataset]) -> dict[str, Channel]:
    """The channels of stored cubes, with what the recipe says of their noise. Each beam includes its pixel window."""
    for name in recipe.channels:
        if name not in cubes:
            raise unknown_name("channel of the source", name, cubes)
    channels = {}
    for name in _used(recipe, list(cubes)):
        cube, stated = cubes[name], (recipe, recipe.channels.get(name, ChannelSettings()))
        noise = {key: value for one in stated for key, value in one if key in _OF_THE_NOISE and value is not None}
        channels[name] = channel_of(cube).changed(polarized=cube.sizes["stokes"] > 1, **noise)
    return channels


def _used(recipe: Recipe, known: list[str]) -> list[str]:
    for name in recipe.use or ():
        if name not in known:
            raise unknown_name("channel in `use`", name, known)
    if recipe.use == []:
        raise InputError("too few channels: `use` is empty; list some, or remove it")
    return [name for name in known if name in (recipe.use or known)]


def _channel(name: str, recipe: Recipe, published: Channel | None) -> Channel:
    settings = recipe.channels.get(name, ChannelSettings())
    changes = recipe.model_dump(include=_FOR_ALL_CHANNELS, exclude_none=True)
    changes |= settings.model_dump(
        include={*_FOR_ALL_CHANNELS, "freq_ghz", "fwhm_arcmin", "polarized"}, exclude_none=True
    )
    # Real maps speak for their own noise, which smoothing or a shorter mission makes unlike the preset's.
    if "depth_uk_arcmin" in changes or recipe.maps.full or settings.maps.full:
        changes = {"depth_uk_arcmin": None, "pol_depth_uk_arcmin": None, **changes}
    if settings.beam:
        changes["fwhm_arcmin"] = None
        changes["beam"] = read_beam(settings.beam.at(settings.beam.url.replace("{channel}", name)), name)
    if settings.bandpass:
        band = changes["bandpass"] = read_bandpass(
            settings.bandpass.at(settings.bandpass.url.replace("{channel}", name)), name
        )
        freq = settings.freq_ghz or (
            published.freq_ghz if published else changes.setdefault("freq_ghz", band.centre_ghz)
        )
        if not 0.7 < band.centre_ghz / freq < 1.4:
            raise InputError(
                f"channels.{name}.bandpass is centred on {band.centre_ghz:.4g} GHz, far from the channel's {freq:g}: "
                "give a table in GHz, for this channel"
            )
    elif bandwidth := settings.bandwidth or recipe.bandwidth:
        changes["bandpass"] = Bandpass.top_hat(changes.get("freq_ghz") or getattr(published, "freq_ghz", 0), bandwidth)
    elif published and changes.get("freq_ghz", published.freq_ghz) != published.freq_ghz:
        changes["bandpass"] = None
    return published.changed(**changes) if published else Channel(name, **changes)


def fingerprint(channel: Channel, *, simulated: bool) -> dict[str, Any]:
    """What a channel adds to a product's key: its settings, and the content of its tables."""
    fields = {field.name: getattr(channel, field.name) for field in dataclasses.fields(channel)}
    fields["beam"] = None if channel.beam is None else digest(np.asarray(channel.beam).tolist())
    fields["bandpass"] = channel.bandpass and digest(channel.band.freq_ghz.tolist(), channel.band.weight.tolist())
    return {name: value for name, value in fields.items() if simulated or name not in _SIMULATOR_ONLY}

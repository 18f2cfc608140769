"""The input files of a run, all found and checked before anything is computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from cubesep.cube.arrays import CMB_GHZ
from cubesep.cube.schema import UNIT
from cubesep.errors import InputError
from cubesep.formats.header import MapHeader
from cubesep.formats.maps import (
    DefaultUnitDiffers,
    MapFile,
    Reading,
    TemplateFile,
    reading_of_maps,
    reading_of_mask,
    reading_of_variance,
)
from cubesep.instrument.channel import Channel
from cubesep.pipeline.files import Finder, Found, Headers
from cubesep.pipeline.recipe import ChannelSettings, CorrelatedFile, Recipe
from cubesep.store.records import digest

SKY = -1  # the observed sky's place among the realizations' numbers
_RECIPE_KEYS = {"sky": "maps", "cmb": "monte_carlo.cmb", "noise": "monte_carlo.noise"}


class Source(NamedTuple):
    """One file, how it is read, and a token that changes if either does."""

    reading: Reading
    token: str


# channel -> realization -> split -> source
Sources = dict[str, dict[int, dict[str, Source]]]


class InputFiles:
    def __init__(self, recipe: Recipe, channels: Mapping[str, Channel], headers: Headers, wanted: range | None) -> None:
        self._recipe, self._channels, self._headers, self._wanted = recipe, channels, headers, wanted
        self._finder = Finder()
        self.frames: dict[str, str | None] = {}  # of each file seen so far
        self._unit_conflict: InputError | None = None
        self._default_unit_is_needed = False
        self._first_files: dict[str, set[tuple[str, tuple[str, ...]]]] = {}

    def mask(self, file: MapFile) -> Source:
        found = self._finder.one(file)
        return self._source(found, reading_of_mask(found.file, self._headers.of([found])[0]))

    def template(self, name: str, file: TemplateFile) -> tuple[Channel, Source]:
        """A foreground's template, as a channel at its frequency."""
        found, channel = self._finder.one(file), Channel(name, file.freq_ghz, 0)
        header = self._headers.of([found])[0]
        if not (file.unit or any(header.units)):
            raise InputError(
                f"{file.url} states no unit: add `unit: uK_RJ` (or whichever it is) to simulate.templates.{name}"
            )
        return channel, self._source(
            found, reading_of_maps(found.file, header, channel, None, None, with_variance=False)
        )

    def correlated(self, name: str, file: CorrelatedFile) -> tuple[Channel, Source]:
        """A template to correlate with, as a channel. Its unit, whatever it is, cancels."""
        found, channel = (
            self._finder.one(file.model_copy(update={"unit": UNIT})),
            Channel(name, CMB_GHZ, file.fwhm_arcmin),
        )
        reading = reading_of_maps(found.file, self._headers.of([found])[0], channel, None, None, with_variance=False)
        return channel, self._source(found, reading)

    def variances(self) -> dict[str, Source]:
        """The channels' variance maps that stand in files of their own."""
        sources = {}
        for name, channel in self._channels.items():
            own = self._recipe.channels.get(name, ChannelSettings())
            if file := own.variance or self._recipe.variance:
                found = self._finder.one(file, name)
                reading = reading_of_variance(
                    found.file, self._headers.of([found])[0], channel, own.unit or self._recipe.unit
                )
                sources[name] = self._source(found, reading)
        return sources

    def maps(self, kind: str) -> Sources:
        """The files of one kind that `Inputs.files` knows; empty if the recipe gives none."""
        patterns = self._patterns(kind)
        found = {
            (name, split): self._find(kind, pattern, name)
            for name, splits in patterns.items()
            for split, pattern in splits.items()
        }
        numbers = sorted(set().union(*found.values()))
        for (name, split), files in found.items():
            pattern = patterns[name][split].url.replace("{channel}", name)
            if not numbers:
                span = "" if self._wanted is None else " within --realizations"
                raise InputError(f"{_RECIPE_KEYS.get(kind, kind)}: no file matches {pattern}{span}; fix the pattern")
            if lacking := [number for number in numbers if number not in files]:
                raise InputError(
                    f"{_RECIPE_KEYS.get(kind, kind)}: realization {lacking[0]} lacks channel {name}, "
                    f"as no file for it matches {pattern}; "
                    "add the file, or leave that realization out with --realizations A:B"
                )
        self._check_distinct(kind, {place: files[numbers[0]] for place, files in found.items()})
        sources: Sources = {name: {number: {} for number in numbers} for name in patterns}
        for (name, split), files in found.items():
            for number, source in self._read_as(kind, name, split, files).items():
                sources[name][number][split] = source
        for name, realizations in sources.items():
            _check_alike(name, [source.reading for splits in realizations.values() for source in splits.values()])
        return sources

    def _patterns(self, kind: str) -> dict[str, dict[str, MapFile]]:
        settings = {name: self._recipe.channels.get(name, ChannelSettings()) for name in self._channels}
        patterns = {name: own.files(kind).by_split(self._recipe.files(kind)) for name, own in settings.items()}
        splits = {split for files in patterns.values() for split in files}
        for name, files in patterns.items():
            if lacking := sorted((splits | {"full"} if splits and kind != "noise" else splits) - set(files)):
                key = _RECIPE_KEYS.get(kind, kind) + (f".{lacking[0]}" if kind != "cmb" else "")
                raise InputError(
                    f"channel {name} has no {key}: give it for every channel, or leave this one out of `use`"
                )
        return patterns if splits else {}

    def _find(self, kind: str, pattern: MapFile, channel: str) -> dict[int, Found]:
        if kind not in ("cmb", "noise"):
            return {SKY: self._finder.one(pattern, channel)}
        found = self._finder.realizations(pattern, channel, _RECIPE_KEYS.get(kind, kind))
        return {number: file for number, file in found.items() if self._wanted is None or number in self._wanted}

    def _check_distinct(self, kind: str, files: Mapping[tuple[str, str], Found]) -> None:
        """One file cannot be two channels or two splits, though channels with one beam can share a CMB."""
        seen: dict[object, str] = {}
        self._first_files[kind] = {(found.file.url, found.file.column or ()) for found in files.values()}
        for (name, split), found in files.items():
            channel, key = self._channels[name], (found.file.url, found.file.column)
            beam = str(channel.width_arcmin) if kind in ("cmb", "components.cmb") else f"{name} {split}"
            if seen.setdefault(key, beam) != beam:
                raise InputError(
                    f"{_RECIPE_KEYS.get(kind, kind)}: {found.file.url} is both channel {name} ({split}) "
                    "and another map; put {channel} in the pattern, and give each split its own"
                )

    def _read_as(self, kind: str, name: str, split: str, files: Mapping[int, Found]) -> dict[int, Source]:
        readings: dict[MapHeader, Reading] = {}
        sources = {}
        for (number, found), header in zip(files.items(), self._headers.of(files.values()), strict=True):
            if header not in readings:
                readings[header] = self._reading(
                    found.file, header, name, with_variance=(kind, split) == ("sky", "full")
                )
            sources[number] = self._source(found, readings[header])
        return sources

    def _reading(self, file: MapFile, header: MapHeader, name: str, *, with_variance: bool) -> Reading:
        own_unit = self._recipe.channels.get(name, ChannelSettings()).unit
        read = partial(reading_of_maps, file, header, self._channels[name], own_unit, with_variance=with_variance)
        try:
            reading = read(self._recipe.unit)
        except DefaultUnitDiffers as conflict:
            self._unit_conflict = conflict
            return read(None)
        self._default_unit_is_needed |= not (file.unit or own_unit or header.units[reading.columns[0]])
        return reading

    def check_together(self) -> None:
        """What can be told only once all the maps have been seen."""
        if self._unit_conflict and not self._default_unit_is_needed:
            raise self._unit_conflict
        if shared := self._first_files.get("cmb", set()) & self._first_files.get("noise", set()):
            raise InputError(f"monte_carlo: {min(shared)[0]} is both CMB and noise; give each its own pattern")

    def _source(self, found: Found, reading: Reading) -> Source:
        self.frames[found.file.url] = reading.frame
        how = [value for name, value in vars(reading).items() if name != "file"]
        return Source(dataclasses.replace(reading, file=reading.file.at(found.file.url)), digest(found.identity, how))


def _check_alike(channel: str, readings: list[Reading]) -> None:
    first = readings[0]
    for other in readings:
        if (other.nside, len(other.columns)) != (first.nside, len(first.columns)):
            described = [
                f"{one.file.url} has Nside {one.nside} and {'IQU'[: len(one.columns)]}" for one in (first, other)
            ]
            raise InputError(
                f"{', but '.join(described)}: give the files of channel {channel} one Nside, and set its "
                "polarized: false if only some have Q and U"
            )

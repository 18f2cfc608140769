"""The input files of a run, all found and checked before anything is computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from cubesep.errors import InputError
from cubesep.formats.header import MapHeader
from cubesep.formats.maps import MapFile, Reading, reading_of_maps, reading_of_mask
from cubesep.instrument.channel import Channel
from cubesep.pipeline.files import Finder, Found, Headers
from cubesep.pipeline.recipe import ChannelSettings, Recipe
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

    def mask(self, file: MapFile) -> Source:
        found = self._finder.one(file)
        return self._source(found, reading_of_mask(found.file, self._headers.of([found])[0]))

    def maps(self, kind: str) -> Sources:
        """The files of the "sky", or of the "cmb" or "noise" ensemble; empty if the recipe gives none."""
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
                raise InputError(f"{_RECIPE_KEYS[kind]}: no file matches {pattern}{span}; fix the pattern")
            if lacking := [number for number in numbers if number not in files]:
                raise InputError(
                    f"{_RECIPE_KEYS[kind]}: realization {lacking[0]} lacks channel {name}, as no file for it matches "
                    f"{pattern}; add the file, or leave that realization out with --realizations A:B"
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
        patterns = {name: own.files(kind).over(self._recipe.files(kind)) for name, own in settings.items()}
        splits = {split for files in patterns.values() for split in files}
        for name, files in patterns.items():
            if lacking := sorted((splits | {"full"} if splits and kind == "sky" else splits) - set(files)):
                key = _RECIPE_KEYS[kind] + (f".{lacking[0]}" if kind != "cmb" else "")
                raise InputError(
                    f"channel {name} has no {key}: give it for every channel, or leave this one out of `use`"
                )
        return patterns if splits else {}

    def _find(self, kind: str, pattern: MapFile, channel: str) -> dict[int, Found]:
        if kind == "sky":
            return {SKY: self._finder.one(pattern, channel)}
        found = self._finder.realizations(pattern, channel, _RECIPE_KEYS[kind])
        return {number: file for number, file in found.items() if self._wanted is None or number in self._wanted}

    def _check_distinct(self, kind: str, files: Mapping[tuple[str, str], Found]) -> None:
        """One file cannot be two channels or two splits, though channels with one beam can share a CMB."""
        seen: dict[object, str] = {}
        for (name, split), found in files.items():
            channel, key = self._channels[name], (found.file.url, found.file.column)
            beam = str(channel.width_arcmin) if kind == "cmb" else f"{name} {split}"
            if seen.setdefault(key, beam) != beam:
                raise InputError(
                    f"{_RECIPE_KEYS[kind]}: {found.file.url} is both channel {name} ({split}) and another map; "
                    "put {channel} in the pattern, and give each split its own"
                )

    def _read_as(self, kind: str, name: str, split: str, files: Mapping[int, Found]) -> dict[int, Source]:
        units = self._recipe.channels.get(name, ChannelSettings()).unit, self._recipe.unit
        with_variance = kind == "sky" and split == "full"
        readings: dict[MapHeader, Reading] = {}
        sources = {}
        for (number, found), header in zip(files.items(), self._headers.of(files.values()), strict=True):
            if header not in readings:
                readings[header] = reading_of_maps(
                    found.file, header, self._channels[name], *units, with_variance=with_variance
                )
            sources[number] = self._source(found, readings[header])
        return sources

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

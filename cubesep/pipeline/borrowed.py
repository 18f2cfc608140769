"""The input cubes that a run takes from its `source`. They are read in place, and keep their keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import xarray as xr
import yaml

from cubesep.cube.schema import MASK_FIELDS
from cubesep.errors import InputError, unknown_name
from cubesep.instrument.channel import Channel
from cubesep.location import Location
from cubesep.pipeline.channels import channels_like
from cubesep.pipeline.product import Product, ensemble_entry
from cubesep.pipeline.recipe import Recipe
from cubesep.sky.redrawn import redrawn
from cubesep.sky.simulation import ENSEMBLES
from cubesep.store.records import INPUT_KINDS, Entry, Run
from cubesep.store.store import Store

_OF_THE_INSTRUMENT = (
    "instrument", "freq_ghz", "fwhm_arcmin", "beam", "bandpass", "bandwidth", "pixel_window", "polarized",
)  # fmt: skip
_IN_PLACE: dict[str, Any] = {"is_regenerated": True, "is_stored": False}


@dataclass
class Taken:
    """The products of a source, as `Sources` groups them."""

    sky: list[Product] = field(default_factory=list)
    ensembles: dict[str, list[Product]] = field(default_factory=dict)
    fiducial: list[Product] = field(default_factory=list)
    components: dict[str, list[Product]] = field(default_factory=dict)
    masks: dict[str, Product] = field(default_factory=dict)
    variances: dict[str, Product] = field(default_factory=dict)
    frames: dict[str, str | None] = field(default_factory=dict)


class Borrowed:
    """Whatever inputs the recipe does not give itself. `entries` and `regeneration` are for the run's record."""

    def __init__(self, recipe: Recipe, wanted: range | None) -> None:
        assert recipe.source is not None
        self._source, self._wanted = recipe.source, wanted
        self._location = Location(**self._source.model_dump(include=set(Location.model_fields)))
        self._store = Store(self._location)
        self._run = self._chosen_run()
        # Recorded with the run named, so that a repeat takes the same inputs after the source has had other runs.
        self.recipe = recipe.model_copy(update={"source": self._source.model_copy(update={"run": self._run.name})})
        self._where = f"run '{self._run.name}' of {self._store.url}"
        self.entries: dict[str, Entry] = {}
        self.regeneration: dict[str, Any] = {}
        self._frames: dict[str, str | None] = {}
        self._taken: list[str] = []
        self.has_sky = self._takes("maps", bool(self._held("sky")), not recipe.gives("sky"))

    @property
    def note(self) -> str:
        return f"Taken from {self._where}: {', '.join(dict.fromkeys(self._taken))}."

    def channels(self) -> dict[str, Channel]:
        """Those of the source's sky. The recipe may choose among them, but a stored cube cannot be described anew."""
        theirs, own = (yaml.safe_load(text) for text in (self._run.recipe, self.recipe.as_yaml()))
        fixed = _OF_THE_INSTRUMENT + ("unit",) * (not self.recipe.gives(*ENSEMBLES, "fiducial", "components"))
        places = {
            f"channels.{name}.": (one, theirs.get("channels", {}).get(name, {}))
            for name, one in own.get("channels", {}).items()
        }
        for place, (ours, stored) in {"": (own, theirs), **places}.items():
            for key in fixed:
                if key in ours and ours[key] != stored.get(key):
                    raise InputError(
                        f"{place}{key} cannot change the maps of {self._where}: remove it, or change that run's recipe"
                    )
        return channels_like(self.recipe, {name: self._product(one).preview for name, one in self._held("sky").items()})

    def inputs(self, channels: Mapping[str, Channel]) -> Taken:
        sky, ensembles = self._cubes("sky", channels) if self.has_sky else [], self._ensembles(channels)
        taken = Taken(
            sky, ensembles, *self._simulation(channels), self._masks(), self._variances(channels), self._frames
        )
        if not self._taken:
            raise InputError(f"source: {self._where} has no input that the recipe lacks; remove `source`")
        return taken

    def _variances(self, channels: Mapping[str, Channel]) -> dict[str, Product]:
        held = self._held("variance") if self.has_sky else {}
        own = [name for name, one in self.recipe.channels.items() if one.variance]
        names = [name for name in channels if name in held and name not in own and not self.recipe.variance]
        return {name: self._take(held[name]) for name in names}

    def _masks(self) -> dict[str, Product]:
        held = {
            name: one for name in MASK_FIELDS for one in self._run.entries if _is(one, "mask", product=f"mask_{name}")
        }
        takes = self._takes("mask", bool(held), not self.recipe.mask.model_fields_set, by_default=self.has_sky)
        return {name: self._take(one) for name, one in held.items() if takes}

    def _simulation(self, channels: Mapping[str, Channel]) -> tuple[list[Product], dict[str, list[Product]]]:
        """The fiducial sky; and the known components, which come only with the sky that they add up to."""
        simulate, has_fiducial = self.recipe.simulate, bool(self._held("fiducial"))
        lacks = not (self.recipe.gives("fiducial") or (simulate and simulate.fiducial))
        takes = self._takes("fiducial", has_fiducial, lacks, by_default=self.has_sky)
        theirs = takes if has_fiducial else self.has_sky and lacks
        names = dict.fromkeys(one.metadata["component"] for one in self._run.entries if _is(one, "sky_component"))
        if self._source.take and "components" in self._source.take and not theirs:
            raise InputError("source.take: components come only with the sky or the fiducial sky that they add up to")
        known = names if self._takes("components", bool(names), not self.recipe.gives("components"), theirs) else ()
        components = {name: self._cubes("sky_component", channels, component=name) for name in known}
        return self._cubes("fiducial", channels) if takes else [], components

    def _ensembles(self, channels: Mapping[str, Channel]) -> dict[str, list[Product]]:
        """One that the source only drew from a seed gives way to the recipe's own `simulate.realizations`."""
        simulates = bool(self.recipe.simulate and self.recipe.simulate.realizations) and not self._source.take
        stored = [kind for kind in ENSEMBLES if self._held(f"sky_mc_{kind}")]
        held = [kind for kind in ENSEMBLES if kind in stored or (kind in self._run.regeneration and not simulates)]
        kinds = [kind for kind in held if not self.recipe.gives(kind)]
        if not self._takes("monte_carlo", bool(held), bool(kinds)):
            return {}
        return {
            kind: self._cubes(f"sky_mc_{kind}", channels) if kind in stored else self._redrawn(kind, channels)
            for kind in kinds
        }

    def _chosen_run(self) -> Run:
        runs = {run.name: run for run in self._store.last_runs()}
        if self._source.run is not None:
            if self._source.run not in runs:
                raise unknown_name(f"run of {self._store.url}", self._source.run, runs)
            return runs[self._source.run]
        with_inputs = [run for run in runs.values() if any(one.metadata["kind"] in INPUT_KINDS for one in run.entries)]
        if not with_inputs:
            raise InputError(f"source: {self._store.url} has no finished run with input cubes; run one into it first")
        return with_inputs[-1]

    def _takes(self, key: str, is_held: bool, is_lacking: bool, by_default: bool = True) -> bool:
        if self._source.take is None:
            takes = is_held and is_lacking and by_default
        elif (takes := key in self._source.take) and not (is_held and is_lacking):
            reason = "the recipe gives that itself" if is_held else f"{self._where} has none"
            raise InputError(f"source.take lists {key}, but {reason}: remove it from the list")
        self._taken += [key] * takes
        return takes

    def _held(self, kind: str, **described: str) -> dict[str, Entry]:
        return {one.metadata["channel"]: one for one in self._run.entries if _is(one, kind, **described)}

    def _check_channels(self, channels: Mapping[str, Channel], held: Mapping[str, Entry], what: str) -> None:
        for name in channels:
            if name not in held:
                raise InputError(f"source: {self._where} has no {what} for channel {name}; leave it out with `use`")

    def _cubes(self, kind: str, channels: Mapping[str, Channel], **described: str) -> list[Product]:
        self._check_channels(channels, held := self._held(kind, **described), kind)
        return [self._take(held[name]) for name in channels]

    def _located(self, entry: Entry) -> Entry:
        metadata = {**entry.metadata, "run": self.recipe.name}
        return entry.model_copy(update={"store": entry.store or self._location, "metadata": metadata})

    def _take(self, entry: Entry) -> Product:
        self.entries[entry.metadata["product"]] = self._located(entry)
        return self._product(entry)

    def _product(self, entry: Entry) -> Product:
        home, name = self._store.whole_home_of(entry), entry.metadata["product"]
        holders = home.holders(entry)

        def make(numbers: Sequence[int] | None) -> xr.Dataset:
            return home.open(ensemble_entry({n: holders[n] for n in numbers}, {}) if holders and numbers else entry)

        tokens = {n: (holders[n].tokens or {})[n] for n in self._within(holders)} if holders else None
        product = Product(name, entry.metadata["kind"], "sky", make, None, tokens=tokens, **_IN_PLACE)
        product.key = entry.key
        self._frames[f"the source's {name}"] = product.preview.attrs["frame"]
        return product

    def _within(self, numbers: Collection[int]) -> list[int]:
        if not (chosen := [number for number in numbers if self._wanted is None or number in self._wanted]):
            raise InputError(f"--realizations selects none of the {min(numbers)} to {max(numbers)} in {self._where}")
        return chosen

    def _redrawn(self, kind: str, channels: Mapping[str, Channel]) -> list[Product]:
        noted, matched = self._run.regeneration[kind], self._run.matched(kind)
        sky, variances = (
            {one.metadata["channel"]: one for one in matched if _is(one, of)} for of in ("sky", "variance")
        )
        self._check_channels(channels, sky, f"{kind} ensemble")
        numbers = self._within(noted["realizations"])
        inputs = [self._product(one) for one in (*sky.values(), *variances.values())]
        drawing = {key: noted[key] for key in ("version", "options", "noise")}
        self.regeneration[kind] = drawing | {
            "realizations": numbers,
            "channels": list(channels),
            "matched": [self._located(one).model_dump(mode="json", exclude_defaults=True) for one in matched],
        }
        drawn: dict[tuple[int, ...], dict[str, xr.Dataset]] = {}

        def make(name: str, wanted: Sequence[int], *opened: xr.Dataset) -> xr.Dataset:
            if tuple(wanted) not in drawn:  # once for all the channels, so that they share tasks
                by_channel = dict(zip(variances, opened[len(sky) :], strict=True))
                drawn[tuple(wanted)] = redrawn(kind, noted, wanted, opened[: len(sky)], by_channel)
            return drawn[tuple(wanted)][name]

        tokens, of = dict.fromkeys(numbers, "simulated"), f"sky_mc_{kind}"
        return [
            Product(f"{of}_{name}", of, "ensembles", partial(make, name), [drawing, name], inputs, tokens, **_IN_PLACE)
            for name in channels
        ]


def _is(entry: Entry, kind: str, **described: str) -> bool:
    return {"kind": kind, **described}.items() <= entry.metadata.items()

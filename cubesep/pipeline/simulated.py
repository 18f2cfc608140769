"""The products that the simulator makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree, channels_of
from cubesep.cube.splits import pairs_of
from cubesep.errors import unknown_name
from cubesep.instrument.channel import Channel
from cubesep.pipeline.channels import fingerprint
from cubesep.pipeline.product import Product
from cubesep.pipeline.recipe import Recipe
from cubesep.sky.simulation import Simulation
from cubesep.sphere.healpix import npix_of

_FOREGROUND_MAPS = 60  # held while the channels are observed
_LENSING_BYTES = 1 << 30
# The options on which each kind of product depends; a change to any other leaves it as it is.
_CMB_OPTIONS = {"seed", "cmb", "cosmology", "ensemble_fnl", "polarization"}
_NOISE_OPTIONS = {"seed", "splits", "polarization"}
_NOT_OF_THE_SKY = {"realizations", "nside", "beam_scale", "ensemble_fnl"}


class Simulator:
    """Simulates the recipe's channels, or matches those of its `real` sky."""

    def __init__(
        self,
        recipe: Recipe,
        channels: Mapping[str, Channel],
        real: Sequence[Product],
        templates: Sequence[Product],
        variances: Mapping[str, Product],
    ) -> None:
        assert recipe.simulate is not None
        self.settings, self._channels = recipe.simulate, channels
        self._real, self._templates, self._variances = list(real), list(templates), variances
        options = {
            name: getattr(self.settings, name) for name in self.settings.model_fields_set & set(Simulation.model_fields)
        }
        cosmology = recipe.cosmology.model_copy(update=self.settings.cosmology.model_dump(exclude_unset=True))
        self._simulation = Simulation(**{**options, "cosmology": cosmology})
        self._stores_ensembles = (
            not recipe.methods if self.settings.store_ensembles is None else self.settings.store_ensembles
        )
        self._observing = list(channels.values()) if real else self._simulation.observing(channels)
        self._nside = max([one.preview.attrs["nside"] for one in real] or [one.nside or 0 for one in self._observing])

    def sky(self, kind: str) -> list[Product]:
        options = set(Simulation.model_fields) - _NOT_OF_THE_SKY
        return self._sky_products(kind, kind, lambda _, **given: self._simulation.sky(**given), options)

    def components(self, also: Sequence[str]) -> dict[str, list[Product]]:
        known, products = self._simulation.component_names, {}
        for name in known if "all" in self.settings.components else dict.fromkeys([*self.settings.components, *also]):
            if name not in known:
                raise unknown_name("component in simulate.components", name, [*known, "all"])
            options = set(Simulation.model_fields) - _NOT_OF_THE_SKY - {"foregrounds", "pysm"}

            def build(_: None, name: str = name, **given: Any) -> xr.DataTree:
                return self._simulation.component(name, **given)

            products[name] = self._sky_products(f"sky_{name}", "sky_component", build, options, component=name)
        return products

    def unlensed(self) -> list[Product]:
        if self._simulation.cmb != "lensed":
            return []
        lmax = 3 * self._nside - 1
        settings = self._settings(_CMB_OPTIONS - {"polarization", "ensemble_fnl"} | {"fnl"})
        return [Product("unlensed_cmb", "unlensed", "simulate", lambda _: self._simulation.unlensed(lmax), settings)]

    def ensemble(self, kind: str, numbers: Sequence[int]) -> list[Product]:
        def build(wanted: Sequence[int], templates: None, **given: Any) -> xr.DataTree:
            return self._simulation.monte_carlo(kind, realizations=wanted, **given)

        return self._products(
            f"sky_mc_{kind}",
            f"sky_mc_{kind}",
            build,
            _CMB_OPTIONS if kind == "cmb" else _NOISE_OPTIONS,
            [],
            stage="ensembles",
            tokens=dict.fromkeys(numbers, "simulated"),
            reading_bytes=_LENSING_BYTES * (kind == "cmb" and self._simulation.cmb == "lensed"),
            is_stored=self._stores_ensembles,
            is_regenerated=True,
        )

    @property
    def guessed_noise(self) -> list[str]:
        """The channels whose noise has to be estimated from the maps alone."""
        bare = [cube for cube in (one.preview for one in self._real) if "variance" not in cube and not pairs_of(cube)]
        names = [cube.attrs["channel"] for cube in bare if cube.attrs["channel"] not in self._variances]
        return [name for name in names if self._channels[name].depth_uk_arcmin is None]

    def regeneration(self, numbers: Sequence[int]) -> dict[str, Any]:
        """What a catalog needs to draw an ensemble again beside the run's stored sky."""
        return {
            "version": Simulation.version,
            "options": self._simulation.model_dump(mode="json", include=_CMB_OPTIONS),
            "realizations": list(numbers),
            "noise": {name: list(channel.noise[:-1]) for name, channel in self._channels.items()},
        }

    def _settings(self, options: set[str]) -> dict[str, Any]:
        chosen = self._simulation.model_dump(mode="json", include=options)
        return {"version": Simulation.version, "nside": self._nside, "variances": list(self._variances), **chosen}

    def _sky_products(
        self, prefix: str, kind: str, build: Callable[..., xr.DataTree], options: set[str], **described: str
    ) -> list[Product]:
        memory = _FOREGROUND_MAPS * 4 * npix_of(self._nside) + _LENSING_BYTES * (self._simulation.cmb == "lensed")
        return self._products(
            prefix, kind, build, options, self._templates, stage="simulate", described=described, reading_bytes=memory
        )

    def _products(
        self,
        prefix: str,
        kind: str,
        build: Callable[..., xr.DataTree],
        options: set[str],
        templates: list[Product],
        **more: Any,
    ) -> list[Product]:
        """One product per channel, all from one tree, so that they share its tasks."""
        inputs = [*self._real, *templates, *self._variances.values()]
        built: dict[Any, tuple[Any, dict[str, xr.Dataset]]] = {}

        def make(name: str, numbers: Sequence[int] | None, *opened: xr.Dataset) -> xr.Dataset:
            key = (tuple(numbers or ()), *map(id, opened))
            if key not in built:
                real, rest = opened[: len(self._real)], opened[len(self._real) :]
                variances = dict(zip(self._variances, (one["variance"] for one in rest[len(templates) :]), strict=True))
                tree = build(
                    numbers,
                    channels=as_tree(real) if real else self._channels,
                    templates=as_tree(rest[: len(templates)]) if templates else None,
                    noise={one.name: one.noise._replace(variance=variances.get(one.name)) for one in self._observing},
                )
                built[key] = opened, channels_of(tree)  # the inputs are kept, so that their ids stay theirs
            return built[key][1][name]

        return [
            Product(
                f"{prefix}_{channel.name}",
                kind,
                make=partial(make, channel.name),
                settings={**self._settings(options), "of": prefix, "channel": fingerprint(channel, simulated=True)},
                inputs=inputs,
                **more,
            )
            for channel in self._observing
        ]

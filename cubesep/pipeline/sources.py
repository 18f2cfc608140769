"""The products that start a plan: input cubes and masks, read from files or simulated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.lazy import batch_size
from cubesep.cube.schema import common_frame
from cubesep.errors import InputError
from cubesep.instrument.channel import Channel
from cubesep.pipeline import ingest
from cubesep.pipeline.channels import channels_in, fingerprint
from cubesep.pipeline.files import Headers
from cubesep.pipeline.inputs import SKY, InputFiles, Source
from cubesep.pipeline.product import Product
from cubesep.pipeline.recipe import Recipe
from cubesep.sky.simulation import ENSEMBLES, Simulation
from cubesep.sphere.healpix import npix_of
from cubesep.stats.base import check_paired
from cubesep.store.records import digest

_INGEST_VERSION = 1


class Sources:
    """`sky` and `ensembles` hold a product per channel; `masks` and `fit_masks` one per mask field and method."""

    def __init__(self, recipe: Recipe, headers: Headers, wanted: range | None) -> None:
        self._channels, self._simulation, self._wanted = channels_in(recipe), recipe.simulate, wanted
        files = InputFiles(recipe, self._channels, headers, wanted)
        self._files = {kind: files.maps(kind) for kind in ("sky", *ENSEMBLES)}
        masks = {name: files.mask(file) for name, file in recipe.mask if file}
        fit_masks = {label: files.mask(file) for label in recipe.methods if (file := recipe.separator(label)[1])}
        simulated_sky = {"the simulated sky": "galactic"} if recipe.simulate and not self._files["sky"] else {}
        self._frame = common_frame({**simulated_sky, **files.frames})

        numbers = self._numbers()
        self.sky = self._sky()
        self.ensembles = {kind: products for kind in ENSEMBLES if (products := self._ensemble(kind, numbers))}
        self.masks = {name: self._mask(f"mask_{name}", source) for name, source in masks.items()}
        self.fit_masks = {label: self._mask(f"fit_mask_{label}", source) for label, source in fit_masks.items()}
        if not self.sky and (recipe.methods or not self.ensembles):
            raise InputError("the recipe has no sky: give `maps`, or `simulate: {nside: 64}`")

    def _numbers(self) -> list[int]:
        """The realizations: those of the files, or else as many as are to be simulated."""
        in_files = [list(next(iter(self._files[kind].values()))) for kind in ENSEMBLES if self._files[kind]]
        if len(in_files) == 2:
            check_paired(*in_files)
        count = self._simulation.realizations if self._simulation else 0
        numbers = in_files[0] if in_files else [n for n in range(count) if self._wanted is None or n in self._wanted]
        if self._wanted is not None and not numbers:
            raise InputError(f"--realizations selects none of the recipe's {count} realizations, which count from 0")
        return numbers

    def _simulated_channels(self, simulation: Simulation) -> list[Channel]:
        """Beside real maps, each channel is simulated on the pixels and Stokes parameters of its own."""
        if not self._files["sky"]:
            return simulation.observing(self._channels)
        channels = []
        for name, sources in self._files["sky"].items():
            reading = sources[SKY]["full"].reading
            if simulation.beam_scale != 1 or simulation.nside not in (None, reading.nside):
                raise InputError("simulate: an ensemble must match the real maps, so remove its nside and beam_scale")
            channels.append(self._channels[name].changed(nside=reading.nside, polarized=len(reading.columns) > 1))
        return simulation.observing(channels)

    def _sky(self) -> list[Product]:
        if self._files["sky"] or not self._simulation:
            return [self._read_sky(self._channels[name], sources[SKY]) for name, sources in self._files["sky"].items()]
        simulation, channels = self._simulation, self._simulated_channels(self._simulation)
        nside = max(channel.nside or 0 for channel in channels)
        drawn = [simulation.version, simulation.seed, simulation.split_names, simulation.index_scatter, nside]
        return [
            Product(
                f"sky_{channel.name}",
                "sky",
                "sky",
                partial(_whole, simulation.sky_cube, channel, nside),
                {"simulation": drawn, "channel": fingerprint(channel, simulated=True)},
                reading_bytes=25 * 4 * npix_of(nside),  # the foregrounds' templates and their drawing
            )
            for channel in channels
        ]

    def _read_sky(self, channel: Channel, sources: Mapping[str, Source]) -> Product:
        tokens = {split: source.token for split, source in sources.items()}
        return Product(
            f"sky_{channel.name}",
            "sky",
            "sky",
            partial(_whole, ingest.sky_cube, channel, sources, self._frame),
            {**self._ingest_settings(channel), "files": tokens},
            files={SKY: _urls(sources)},
            reading_bytes=max(source.reading.memory_bytes for source in sources.values()),
        )

    def _ingest_settings(self, channel: Channel) -> dict[str, Any]:
        return {"ingest": _INGEST_VERSION, "channel": fingerprint(channel, simulated=False), "frame": self._frame}

    def _ensemble(self, kind: str, numbers: Sequence[int]) -> list[Product]:
        if self._files[kind]:
            return self._read_ensemble(kind)
        if not (self._simulation and numbers):
            return []
        simulation, channels = self._simulation, self._simulated_channels(self._simulation)
        batch = batch_size((1 + 2 * channel.polarized) * npix_of(channel.nside or 0) for channel in channels)
        real = self._files["sky"]
        splits = list(next(iter(real.values()))[SKY]) if real else simulation.split_names
        drawn = [simulation.version, simulation.seed, splits if kind == "noise" else None]
        return [
            Product(
                f"sky_mc_{kind}_{channel.name}",
                f"sky_mc_{kind}",
                "ensembles",
                partial(simulation.ensemble_cube, kind, channel, splits=splits, batch=batch, frame=self._frame),
                {"simulation": drawn, "channel": fingerprint(channel, simulated=True), "frame": self._frame},
                tokens=dict.fromkeys(numbers, "simulated"),
            )
            for channel in channels
        ]

    def _read_ensemble(self, kind: str) -> list[Product]:
        firsts = {name: next(iter(sources.values())) for name, sources in self._files[kind].items()}
        readings = {name: next(iter(splits.values())).reading for name, splits in firsts.items()}
        batch = batch_size(len(reading.columns) * npix_of(reading.nside) for reading in readings.values())
        products = []
        for name, sources in self._files[kind].items():
            form = {"nside": readings[name].nside, "stokes": len(readings[name].columns), "splits": list(firsts[name])}
            product = Product(
                f"sky_mc_{kind}_{name}",
                f"sky_mc_{kind}",
                "ensembles",
                partial(ingest.ensemble_cube, kind, self._channels[name], sources, batch=batch, frame=self._frame),
                {**self._ingest_settings(self._channels[name]), **form},
                tokens={number: digest([one.token for one in splits.values()]) for number, splits in sources.items()},
                files={number: _urls(splits) for number, splits in sources.items()},
                reading_bytes=readings[name].memory_bytes,
            )
            products.append(product)
        return products

    def _mask(self, name: str, source: Source) -> Product:
        return Product(
            name,
            "mask",
            "sky",
            partial(_whole, ingest.mask_dataset, source, self._frame),
            {"ingest": _INGEST_VERSION, "file": source.token, "frame": self._frame},
            files={SKY: source.reading.file.url},
            reading_bytes=source.reading.memory_bytes,
        )


def _whole(make: Any, *arguments: Any) -> xr.Dataset:
    """For a product that has no realizations to choose from: the last argument is that choice."""
    return make(*arguments[:-1])


def _urls(sources: Mapping[str, Source]) -> dict[str, str]:
    return {split: source.reading.file.url for split, source in sources.items()}

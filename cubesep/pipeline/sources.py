"""The products that start a plan: cubes and masks that are read from files, and those that are simulated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.lazy import batch_size
from cubesep.cube.schema import common_frame
from cubesep.errors import InputError
from cubesep.formats.catalogs import read_catalog
from cubesep.formats.maps import MapFile
from cubesep.instrument.channel import Channel
from cubesep.pipeline import ingest
from cubesep.pipeline.borrowed import Borrowed, Taken
from cubesep.pipeline.channels import channels_in, fingerprint
from cubesep.pipeline.files import Headers
from cubesep.pipeline.inputs import SKY, InputFiles, Source
from cubesep.pipeline.product import Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.simulated import Simulator
from cubesep.sky.simulation import ENSEMBLES
from cubesep.sphere.healpix import npix_of
from cubesep.stats.base import check_paired
from cubesep.stats.comparison import Comparison
from cubesep.store.records import digest

_INGEST_VERSION = 2
_OF_A_SIMULATED_SKY = {
    "components",
    "templates",
    "foregrounds",
    "pysm",
    "dust",
    "index_scatter",
    "gains",
    "gain_scatter",
}


class Sources:
    """`sky`, `fiducial`, and each of `ensembles` and `components`, hold a product per channel."""

    def __init__(self, recipe: Recipe, headers: Headers, wanted: range | None) -> None:
        borrowed = Borrowed(recipe, wanted) if recipe.source else None
        if borrowed and borrowed.has_sky:
            channels = borrowed.channels()
        else:
            channels = {} if recipe.has_only_external else channels_in(recipe)
        self._channels = channels
        taken = borrowed.inputs(channels) if borrowed else Taken()
        simulated = recipe.simulate is not None and bool(channels) and not taken.sky
        if recipe.simulate:  # files beside a simulated sky are of the same, widened, instrument
            self._channels = {name: one.widened(recipe.simulate.beam_scale) for name, one in channels.items()}
        files = InputFiles(recipe, self._channels, headers, wanted)
        components = {name: f"components.{name}" for name in recipe.component_files}
        self._files = {kind: files.maps(kind) for kind in ("sky", "fiducial", *ENSEMBLES, *components.values())}
        masks = {name: files.mask(file) for name, file in recipe.mask if file}
        method_files = {label: _by_channel(recipe, label, channels) for label in recipe.methods}
        method_masks = {
            file: files.mask(file) for given in method_files.values() for kind, file in given.values() if kind == "mask"
        }
        templates = recipe.simulate.templates if recipe.simulate else {}
        template_sources = {name: files.template(name, file) for name, file in templates.items()}
        variances = files.variances()
        of_analyses = {name: recipe.analysis_files(name) for name in recipe.analyses}
        correlated = {
            key: files.correlated(key, file) for one in of_analyses.values() for key, file in one.maps.items()
        }
        weights = {file: files.mask(file) for one in of_analyses.values() for _, file in one.weights if file}
        files.check_together()
        simulated_sky = {"the simulated sky": "galactic"} if simulated and not self._files["sky"] else {}
        self._frame = common_frame({**simulated_sky, **taken.frames, **files.frames})
        _check_like_sky(self._files, taken.sky)

        self.sky, self.fiducial = self._skies("sky", "sky", "sky"), self._skies("fiducial", "fiducial", "fiducial")
        self.components = {
            name: self._skies(kind, f"sky_{name}", "sky_component", component=name) for name, kind in components.items()
        }
        self.ensembles = {kind: self._ensemble(kind) for kind in ENSEMBLES if self._files[kind]}
        self.masks = {name: self._map(f"mask_{name}", "mask", ingest.mask_dataset, one) for name, one in masks.items()}
        self.sky, self.fiducial = self.sky or taken.sky, self.fiducial or taken.fiducial
        self.components, self.masks = self.components or taken.components, self.masks or taken.masks
        self.ensembles |= taken.ensembles
        self.method_arrays: dict[str, dict[tuple[str, ...], Product]] = {label: {} for label in method_files}
        for label, given in method_files.items():
            for keys, (kind, file) in given.items():
                name = "_".join((*keys, label))
                self.method_arrays[label][keys] = (
                    self._map(name, kind, ingest.mask_dataset, method_masks[file])
                    if kind == "mask"
                    else _catalog(name, file, self._frame)
                )
        template_products = [
            self._sky(f"template_{channel.name}", "template", channel, {"full": source})
            for channel, source in template_sources.values()
        ]
        variance_products = taken.variances | {
            name: self._map(f"variance_{name}", "variance", ingest.variance_dataset, one, channel=name)
            for name, one in variances.items()
        }
        self.others = [*template_products, *variance_products.values()]
        self.analysis_files: dict[str, dict[str, dict[str, Product]]] = {}
        for name, one in of_analyses.items():
            maps = {
                key: self._sky(f"correlated_{key}", "correlated", correlated[key][0], {"full": correlated[key][1]})
                for key in one.maps
            }
            by_field = {
                key: self._map(f"weights_{key}_{name}", "mask", ingest.mask_dataset, weights[file])
                for key, file in one.weights
                if file
            }
            self.analysis_files[name] = {"maps": maps, "weights": by_field}
            self.others += [*maps.values(), *by_field.values()]
        self.recipe = borrowed.recipe if borrowed else recipe
        self.borrowed = borrowed.entries if borrowed else {}
        self.regeneration: dict[str, Any] = dict(borrowed.regeneration) if borrowed else {}
        self.notes: list[str] = [borrowed.note] if borrowed else []
        if not channels:
            return
        numbers = self._numbers(recipe.simulate.realizations if recipe.simulate else 0, wanted)
        if recipe.simulate:
            simulator = Simulator(recipe, channels, self.sky, template_products, variance_products)
            refits = any(recipe.separator(label)[0].refit for label in recipe.methods)
            self._fill_in(
                simulator, numbers, ENSEMBLES if refits else ["cmb"] * (Comparison.analysis in recipe.analyses)
            )
        if not self.sky and (recipe.methods or not self.ensembles):
            raise InputError("the recipe has no sky: give `maps`, or `simulate: {nside: 64}`")

    @property
    def products(self) -> list[Product]:
        groups = [self.sky, self.fiducial, *self.components.values(), *self.ensembles.values(), self.others]
        arrays = [by_keys.values() for by_keys in self.method_arrays.values()]
        return [product for group in (*groups, self.masks.values(), *arrays) for product in group]

    def _fill_in(self, simulator: Simulator, numbers: list[int], needed_components: Sequence[str]) -> None:
        """Simulate whatever the files do not give."""
        settings, has_real_sky = simulator.settings, bool(self.sky)
        if settings.fiducial and (self.fiducial or not has_real_sky):
            raise InputError(
                "simulate.fiducial adds a simulated sky beside real `maps`, in place of `fiducial`: remove it"
            )
        if has_real_sky and not settings.fiducial:
            if idle := sorted(settings.model_fields_set & _OF_A_SIMULATED_SKY):
                raise InputError(f"simulate.{idle[0]} belongs to a simulated sky: remove it, or add `fiducial: true`")
        else:
            if has_real_sky:
                self.fiducial = simulator.sky("fiducial")
            else:
                self.sky = simulator.sky("sky")
            self.components = {**simulator.components(needed_components), **self.components}
            self.others += simulator.unlensed()
        drawn = [kind for kind in ENSEMBLES if numbers and kind not in self.ensembles]
        for kind in drawn:
            self.ensembles[kind] = simulator.ensemble(kind, numbers)
            self.regeneration[kind] = simulator.regeneration(numbers)
        if simulator.guessed_noise and ("noise" in drawn or settings.fiducial):
            self.notes.append(
                f"The simulated noise of {', '.join(simulator.guessed_noise)} is a rough estimate from the maps alone; "
                "splits, `variance` or `depth_uk_arcmin` would give a better one."
            )

    def _numbers(self, simulated: int, wanted: range | None) -> list[int]:
        """The realizations: those of the files or the source, or else as many as are to be simulated."""
        given = [list(self.ensembles[kind][0].tokens or ()) for kind in ENSEMBLES if kind in self.ensembles]
        if len(given) == 2:
            check_paired(*given)
        numbers = given[0] if given else [n for n in range(simulated) if wanted is None or n in wanted]
        if wanted is not None and not numbers:
            raise InputError(
                f"--realizations selects none of the recipe's {simulated} realizations, which count from 0"
            )
        return numbers

    def _skies(self, files: str, prefix: str, kind: str, **described: str) -> list[Product]:
        return [
            self._sky(f"{prefix}_{name}", kind, self._channels[name], sources[SKY], **described)
            for name, sources in self._files[files].items()
        ]

    def _sky(self, name: str, kind: str, channel: Channel, sources: Mapping[str, Source], **described: str) -> Product:
        return Product(
            name,
            kind,
            "sky",
            lambda _: ingest.sky_cube(channel, sources, self._frame),
            {**self._settings(channel), "files": {split: source.token for split, source in sources.items()}},
            files={SKY: _urls(sources)},
            described=described,
            reading_bytes=max(source.reading.memory_bytes for source in sources.values()),
        )

    def _settings(self, channel: Channel) -> dict[str, Any]:
        return {"ingest": _INGEST_VERSION, "channel": fingerprint(channel, simulated=False), "frame": self._frame}

    def _ensemble(self, kind: str) -> list[Product]:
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
                {**self._settings(self._channels[name]), **form},
                tokens={number: digest([one.token for one in splits.values()]) for number, splits in sources.items()},
                files={number: _urls(splits) for number, splits in sources.items()},
                reading_bytes=readings[name].memory_bytes,
            )
            products.append(product)
        return products

    def _map(
        self, name: str, kind: str, read: Callable[[Source, str], xr.Dataset], source: Source, **described: str
    ) -> Product:
        return Product(
            name,
            kind,
            "sky",
            lambda _: read(source, self._frame),
            {"ingest": _INGEST_VERSION, "file": source.token, "frame": self._frame},
            files={SKY: source.reading.file.url},
            described=described,
            reading_bytes=source.reading.memory_bytes,
        )


def _check_like_sky(files: Mapping[str, Mapping[str, Mapping[int, Mapping[str, Source]]]], sky: list[Product]) -> None:
    """Files beside a source's sky are given its transfer functions, which hold for its Nside alone."""
    for cube in (one.preview for one in sky):
        name, nside = cube.attrs["channel"], cube.attrs["nside"]
        firsts = [next(iter(by_channel[name].values())) for by_channel in files.values() if by_channel]
        for reading in (source.reading for splits in firsts for source in splits.values()):
            if reading.nside != nside:
                raise InputError(
                    f"{reading.file.url} has Nside {reading.nside}, but the source's channel {name} has {nside}: "
                    "give files of that Nside, or add them to the source's recipe"
                )


def _by_channel(
    recipe: Recipe, label: str, channels: Mapping[str, Channel]
) -> dict[tuple[str, ...], tuple[str, MapFile]]:
    """The kind and the file of each of a method's array options, with `{channel}` spelled out."""
    separator, files = recipe.separator(label)
    spelled: dict[tuple[str, ...], tuple[str, MapFile]] = {}
    for keys, file in files.items():
        if keys[0] not in separator.by_channel or "{channel}" not in file.url or keys[-1] in channels:
            named = {keys: file.url.replace("{channel}", keys[-1]) if keys[-1] in channels else file.url}
        else:
            names = [name for name in separator.channels or channels if name in channels]
            names = [name for name in names if keys[-1] != "P" or channels[name].polarized]
            named = {(*keys, name): file.url.replace("{channel}", name) for name in names}
        spelled |= {place: (separator.files[keys[0]], file.at(url)) for place, url in named.items()}
    return spelled


def _catalog(name: str, file: MapFile, frame: str) -> Product:
    table = read_catalog(file, frame)
    dataset = xr.Dataset({"catalog": (("source", "column"), table)})
    return Product(
        name, "source_catalog", "sky", lambda _: dataset, digest(table.tobytes().hex()), files={SKY: file.url}
    )


def _urls(sources: Mapping[str, Source]) -> dict[str, str]:
    return {split: source.reading.file.url for split, source in sources.items()}

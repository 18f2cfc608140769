"""Finding and opening the products of a store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree, channels_of
from cubesep.errors import InputError, UnknownName, unknown_name
from cubesep.instrument.channel import Noise
from cubesep.separators.registry import SEPARATORS
from cubesep.separators.solution import Solution
from cubesep.sky.simulation import ENSEMBLES, Simulation
from cubesep.store.intake_catalog import entries_of
from cubesep.store.records import Entry, Run
from cubesep.store.store import Store

SEARCH_KEYS = (
    "run",
    "product",
    "kind",
    "method",
    "label",
    "channel",
    "component",
    "nside",
    "fwhm_arcmin",
    "split",
    "stokes",
    "realizations",
)


class Product:
    """One entry of a catalog."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self.metadata = entry.metadata

    def read(self) -> xr.Dataset:
        """The lazy Dataset. Computing it raises an error that names any missing or damaged chunk."""
        return self._store.open(self._entry).copy(deep=True)

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """The recipe, settings, inputs and software versions behind each stored part."""
        return [part.provenance.model_dump() for part in self._store.parts(self._entry.parts)]

    def __repr__(self) -> str:
        return f"Product({self.metadata})"


class Catalog(Mapping[str, Product]):
    """Products by `<run>/<product>`, or by their plain name, which follows the last run."""

    def __init__(self, store: Store, runs: list[Run], whole_runs: Mapping[str, Run] | None = None) -> None:
        self._store, self._runs, self._whole_runs = store, runs, whole_runs or {run.name: run for run in runs}
        self._entries, self._aliases = entries_of(runs)

    def __getitem__(self, name: str) -> Product:
        entry = self._entries.get(self._aliases.get(name, name))
        if entry is None:
            raise unknown_name("product", name, self._entries if "/" in name else self._aliases)
        return Product(self._store, entry)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        columns = ("kind", "method", "nside", "stokes", "split", "realizations")
        rows: list[tuple[str, ...]] = [("product", *columns)]
        rows += [(name, *(_cell(entry.metadata.get(key)) for key in columns)) for name, entry in self._entries.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    @property
    def runs(self) -> list[str]:
        """The names of the finished runs, oldest first."""
        return [run.name for run in self._runs]

    def search(self, **wanted: Any) -> Catalog:
        """The products whose metadata match every key. A list of values matches any of them."""
        for key in wanted:
            if key not in SEARCH_KEYS:
                raise unknown_name("search key", key, SEARCH_KEYS)

        def matches(entry: Entry) -> bool:
            return all(_texts(value, key) & _texts(entry.metadata.get(key), key) for key, value in wanted.items())

        found = [{name: entry for name, entry in run.products.items() if matches(entry)} for run in self._runs]
        runs = [run.model_copy(update={"products": products}) for run, products in zip(self._runs, found, strict=True)]
        return Catalog(self._store, [run for run in runs if run.products], self._whole_runs)

    def recipe(self) -> str:
        """The recipe of the last run here, with absolute paths."""
        if not self._runs:
            raise InputError(f"{self._store.url} has no finished run: run its recipe to the end")
        return self._runs[-1].recipe

    def sky(self) -> xr.DataTree:
        """The input maps, with a node per channel."""
        return self._channels("sky", kind="sky")

    def fiducial(self) -> xr.DataTree:
        """The fiducial simulation that stands beside real maps."""
        return self._channels("fiducial sky", kind="fiducial")

    def component(self, name: str) -> xr.DataTree:
        """One known component of a simulated sky."""
        return self._channels(f"component {name}", kind="sky_component", component=name)

    def monte_carlo(self, kind: str) -> xr.DataTree:
        """The input ensemble of "cmb" or of "noise". A simulated one that was not stored is drawn again."""
        if kind not in ENSEMBLES:
            raise unknown_name("ensemble", kind, ENSEMBLES)
        stored, last = f"sky_mc_{kind}", self._last_run()
        if not self._runs or kind not in self._runs[-1].regeneration or last.search(kind=stored):
            return self._channels(f"{kind} ensemble", kind=stored)
        # Drawn as the whole run drew it, whatever a search has left of that run.
        whole = Catalog(self._store, [self._whole_runs[self._runs[-1].name]])
        cubes = channels_of(whole._regenerated(kind, **self._runs[-1].regeneration[kind]))
        kept = {product.metadata["channel"] for product in last.search(kind="sky").values()}
        return as_tree(cube for name, cube in cubes.items() if name in (kept or cubes))

    def _last_run(self) -> Catalog:
        return Catalog(self._store, self._runs[-1:])

    def _regenerated(
        self, kind: str, version: int, options: dict[str, Any], realizations: list[int], noise: dict[str, list[Any]]
    ) -> xr.DataTree:
        if version != Simulation.version:
            raise InputError(f"the {kind} ensemble was drawn by another version of the simulator: run its recipe again")
        variances = {one.metadata["channel"]: one.read()["variance"] for one in self.search(kind="variance").values()}
        stated = {name: Noise(*levels)._replace(variance=variances.get(name)) for name, levels in noise.items()}
        return Simulation(**options).monte_carlo(kind, self.sky(), realizations, noise=stated)

    def solution(self, label: str) -> Solution:
        """A fitted method, by the label that it has in the recipe."""
        product = self[f"solution_{label}"]
        return SEPARATORS[product.metadata["method"]].solution_type(product.read())

    def _channels(self, description: str, **wanted: str) -> xr.DataTree:
        found = self._last_run().search(**wanted)
        if not found:
            raise UnknownName(f"the catalog's last run has no {description}: add it to the recipe, or pick another run")
        return as_tree(product.read() for product in found.values())


def open_catalog(store: Any, *, run: str | None = None) -> Catalog:
    """The catalog of a folder, an s3:// URL, or `{"url": ..., "anon": ..., "profile": ..., "endpoint_url": ...}`."""
    opened = Store(store)
    runs = {finished.name: finished for finished in opened.runs()}
    if run is not None and run not in runs:
        raise unknown_name("run", run, runs)
    return Catalog(opened, list(runs.values()) if run is None else [runs[run]])


def _texts(value: Any, key: str) -> set[str]:
    """Values as text, so that 64 from Python and "64" from the command line are alike."""
    items = value if isinstance(value, list | tuple | set) else [] if value is None else [value]
    texts = {str(item) for item in items}
    return {text.removesuffix(".0") for text in texts} if key == "fwhm_arcmin" else texts


def _cell(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else "" if value is None else str(value)

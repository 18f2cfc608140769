"""The catalog of one store: its runs' products, inputs and solutions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import xarray as xr

from cubesep.catalog.listing import Listing, Product, check_search, matches
from cubesep.cube.schema import as_tree
from cubesep.errors import InputError, UnknownName, unknown_name
from cubesep.separators.registry import SEPARATORS
from cubesep.separators.solution import Solution
from cubesep.sky.redrawn import redrawn
from cubesep.sky.simulation import ENSEMBLES
from cubesep.store.intake_catalog import entries_of
from cubesep.store.records import Entry, Run
from cubesep.store.store import Store


class Catalog(Listing):
    """Products by `<run>/<product>`, or by their plain name, which follows the last run."""

    def __init__(self, store: Store, runs: list[Run], whole_runs: Mapping[str, Run] | None = None) -> None:
        self._store, self._runs, self._whole_runs = store, runs, whole_runs or {run.name: run for run in runs}
        self._entries, self._aliases = entries_of(runs)
        self.url = store.url

    def __getitem__(self, name: str) -> Product:
        whole_name = self._aliases.get(name, name)
        if whole_name not in self._entries:
            raise unknown_name("product", name, self._entries if "/" in name else self._aliases)
        return Product(self._store, self._entries[whole_name], self._whole_runs[whole_name.partition("/")[0]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def runs(self) -> list[str]:
        """The names of the finished runs, oldest first."""
        return [run.name for run in self._runs]

    def search(self, **wanted: Any) -> Catalog:
        """The products whose metadata match every key. A list of values matches any of them."""
        check_search(wanted)

        def found(entries: Mapping[str, Entry]) -> dict[str, Entry]:
            return {name: entry for name, entry in entries.items() if matches(entry.metadata, wanted)}

        runs = [
            run.model_copy(update={"products": found(run.products), "borrowed": found(run.borrowed)})
            for run in self._runs
        ]
        return Catalog(self._store, [run for run in runs if run.entries], self._whole_runs)

    def recipe(self) -> str:
        """The recipe of the last run here, with absolute paths."""
        if not self._runs:
            raise InputError(f"{self.url} has no finished run: run its recipe to the end")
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
        stored = f"sky_mc_{kind}"
        if not self._runs or kind not in self._runs[-1].regeneration or self._inputs(kind=stored):
            return self._channels(f"{kind} ensemble", kind=stored)
        # Drawn as the whole run drew it, whatever a search has left of that run.
        whole = self._whole_runs[self._runs[-1].name]
        noted, matched = whole.regeneration[kind], whole.matched(kind)
        sky, variances = (
            {one.metadata["channel"]: self._store.open(one) for one in matched if one.metadata["kind"] == of}
            for of in ("sky", "variance")
        )
        cubes = redrawn(kind, noted, noted["realizations"], list(sky.values()), variances)
        kept = {entry.metadata["channel"] for entry in self._inputs(kind="sky")}
        return as_tree(cube for name, cube in cubes.items() if name in (kept or noted.get("channels", cubes)))

    def solution(self, label: str) -> Solution:
        """A fitted method, by the label that it has in the recipe."""
        product = self[f"solution_{label}"]
        return SEPARATORS[product.metadata["method"]].solution_type(product.read())

    def _inputs(self, **wanted: str) -> list[Entry]:
        return [entry for run in self._runs[-1:] for entry in run.entries if matches(entry.metadata, wanted)]

    def _channels(self, description: str, **wanted: str) -> xr.DataTree:
        if not (found := self._inputs(**wanted)):
            raise UnknownName(f"the catalog's last run has no {description}: add it to the recipe, or pick another run")
        return as_tree(self._store.open(entry).copy(deep=True) for entry in found)

"""One product of a plan: how to make it, what identifies it, and how much of it a store already has."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xarray as xr

from cubesep.store.records import Entry, Part, digest

FACTS = ("nside", "fwhm_arcmin", "channel", "stokes", "split")  # three attributes and two coordinates
_PROCESS_BYTES = 400 << 20  # a worker with the libraries loaded


@dataclass(eq=False)
class Product:
    """`make(numbers, *inputs)` gives the lazy Dataset: for an ensemble, of those realizations only."""

    name: str
    kind: str
    stage: str
    make: Callable[..., xr.Dataset]
    settings: Any  # everything but the inputs that decides the result, with the algorithm's version
    inputs: Sequence[Product] = ()
    tokens: Mapping[int, str] | None = None  # what each realization of an ensemble is made from
    files: Mapping[int, Any] = field(default_factory=dict)  # by realization, for the record
    described: Mapping[str, Any] = field(default_factory=dict)
    reading_bytes: int = 0
    # Two fits can differ by rounding. Each gets its own path, and the first record wins.
    is_fit: bool = False
    # A simulated ensemble is quicker to draw again than to read, and need not be stored at all.
    is_regenerated: bool = False
    is_stored: bool = True
    summary: Callable[[xr.Dataset], str] | None = None

    @cached_property
    def key(self) -> str:
        """Chains the inputs' keys. An ensemble's key leaves out its size, which its tokens carry."""
        whole = self.tokens is None
        return digest(self.kind, self.settings, [[one.key, whole and one.tokens] for one in self.inputs])

    @cached_property
    def preview(self) -> xr.Dataset:
        """The product as a graph straight from the files. Building it checks every option, and gives the sizes."""
        return self.make(self.tokens and list(self.tokens), *(one.preview for one in self.inputs))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the catalog says of its contents. A plan takes them from an earlier run if it can."""
        dataset = self.preview
        facts = {name: dataset.attrs[name] for name in FACTS[:3] if name in dataset.attrs}
        return facts | {name: dataset[name].values.tolist() for name in FACTS[3:] if name in dataset.dims}

    @property
    def metadata(self) -> dict[str, Any]:
        count = {"realizations": len(self.tokens)} if self.tokens else {}
        return {"product": self.name, "kind": self.kind, **self.described, **self.facts, **count}

    @property
    def memory_bytes(self) -> int:
        """What one task may need: a block of every input, and working copies of the largest block."""
        blocks = [_block_bytes(one.preview) for one in self.inputs]
        drawing = max((one.reading_bytes for one in self.inputs if one.is_regenerated), default=0)
        return (
            _PROCESS_BYTES + self.reading_bytes + drawing + sum(blocks) + 3 * max([*blocks, _block_bytes(self.preview)])
        )

    def derived(
        self, kind: str, label: str, stage: str, function: Callable[..., xr.Dataset], settings: Any, *more: Product
    ) -> Product:
        """The product `function(self, *more)`, with the same realizations."""

        def make(_: Any, *inputs: xr.Dataset) -> xr.Dataset:
            return function(*inputs)

        inputs = [self, *more]
        return Product(f"{kind}_{label}", kind, stage, make, settings, inputs, self.tokens, described=self.described)

    def unstored(self) -> Product:
        """Have the tasks that need this product make it anew each time."""
        if not self.is_regenerated:
            self.reading_bytes = self.memory_bytes - _PROCESS_BYTES
        self.is_regenerated, self.is_stored = True, False
        return self

    def _holders(self, parts: Sequence[Part]) -> dict[int, Part]:
        """The stored part that holds each up-to-date realization; large parts first, so that few are needed."""
        holders: dict[int, Part] = {}
        for part in sorted(parts, key=lambda part: (-len(part.tokens or ()), part.id)):
            for number, token in (part.tokens or {}).items():
                if (self.tokens or {}).get(number) == token:
                    holders.setdefault(number, part)
        return holders

    def missing(self, parts: Sequence[Part]) -> list[int]:
        """The realizations of an ensemble that none of its stored `parts` holds."""
        holders = self._holders(parts)
        return [number for number in self.tokens or () if number not in holders]

    def share_missing(self, parts: Sequence[Part]) -> float:
        return float(not parts) if self.tokens is None else len(self.missing(parts)) / len(self.tokens)

    def entry(self, parts: Sequence[Part], numbers: Sequence[int] | None = None, **described: Any) -> Entry:
        """Where the product, or some of its realizations, lies among its stored `parts`."""
        metadata = {**described, **self.metadata}
        if self.tokens is None:
            return Entry(parts=[parts[0].id], metadata=metadata)
        holders, numbers = self._holders(parts), numbers or list(self.tokens)
        return ensemble_entry({number: holders[number] for number in numbers}, metadata)


@dataclass(frozen=True)
class Cleaned:
    """A separated map and its ensembles, by kind, and what is left in it of each known component."""

    label: str
    by_kind: Mapping[str, Product]
    components: Mapping[str, Product] = field(default_factory=dict)
    is_fiducial: bool = False
    is_external: bool = False
    target: str = "cmb"  # the kind of the map itself


def keys_behind(products: Sequence[Product]) -> set[str]:
    """The keys of these products, and of all that they are made from."""
    found, new = set(products), set(products)
    while new := {one for product in new for one in product.inputs} - found:
        found |= new
    return {product.key for product in found}


def ensemble_entry(holders: Mapping[int, Part], metadata: dict[str, Any]) -> Entry:
    """The entry for some realizations, given the part that holds each."""
    used = {part.id: part for part in holders.values()}
    stored = [(part.id, number) for part in used.values() for number in part.tokens or ()]
    row_of = {place: row for row, place in enumerate(stored)}
    rows = [row_of[part.id, number] for number, part in holders.items()]
    return Entry(parts=list(used), rows=None if rows == list(range(len(stored))) else rows, metadata=metadata)


def _block_bytes(dataset: xr.Dataset) -> int:
    lazy = [variable.data for variable in dataset.data_vars.values() if variable.chunks]
    return max((math.prod(array.chunksize) * array.dtype.itemsize for array in lazy), default=0)

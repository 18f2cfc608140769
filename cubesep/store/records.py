"""The small JSON documents that say what a store holds."""

from __future__ import annotations

import json
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from itertools import chain
from platform import python_version
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cubesep.location import Location

# What a run in another store may take as its `source`.
INPUT_KINDS = ("sky", "fiducial", "sky_component", "sky_mc_cmb", "sky_mc_noise", "variance", "mask")
_LIBRARIES = ("cubesep", "numpy", "ducc0", "numba", "healpy", "astropy", "xarray", "zarr", "dask")


def digest(*parts: Any) -> str:
    """A short, stable name for JSON values."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def key_of(part_id: str) -> str:
    return part_id.partition("/")[0]


@cache
def software() -> dict[str, str]:
    return {"python": python_version(), **{name: version(name) for name in _LIBRARIES}}


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Provenance(_Record):
    """How a product came to be."""

    product: str
    recipe: str
    settings: Any
    inputs: Any
    software: dict[str, str]


class Part(_Record):
    """One finished Zarr group: a whole product, or some realizations of an ensemble."""

    id: str  # <product's key>/<part's name>
    path: str
    documents: dict[str, int]  # the checksum of each zarr.json
    blocks: dict[str, list[int]]  # the Dask block shape of each variable that is read lazily
    tokens: dict[int, str] | None  # what each realization was made from, in stored order
    provenance: Provenance

    @property
    def input_keys(self) -> dict[str, str]:
        """The key of each product that this was made from, by name."""
        return self.provenance.inputs.get("products", {})


class Entry(_Record):
    """A product as one run sees it."""

    parts: list[str]
    rows: list[int] | None = None  # which realizations of the joined parts, if not all of them in order
    metadata: dict[str, Any]
    store: Location | None = None  # where the parts are, if they are another store's

    @property
    def key(self) -> str:
        return key_of(self.parts[0])


class Run(_Record):
    name: str
    finished: str
    recipe: str
    software: dict[str, str]
    products: dict[str, Entry]
    regeneration: dict[str, Any]  # how to draw each simulated ensemble again
    borrowed: dict[str, Entry] = Field(default_factory=dict)  # the inputs that stay in its `source`

    @property
    def entries(self) -> list[Entry]:
        return [*self.borrowed.values(), *self.products.values()]

    @property
    def taken(self) -> list[Entry]:
        """All that it needs of its source."""
        return [one for one in chain(self.entries, *map(self.matched, self.regeneration)) if one.store]

    def matched(self, kind: str) -> list[Entry]:
        """The sky and variances that a simulated ensemble was drawn to match: the source's, if it was drawn there."""
        if "matched" in self.regeneration[kind]:
            return [Entry.model_validate(one) for one in self.regeneration[kind]["matched"]]
        return [one for one in self.entries if one.metadata["kind"] in ("sky", "variance")]

"""The small JSON documents that say what a store holds."""

from __future__ import annotations

import json
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from platform import python_version
from typing import Any

from pydantic import BaseModel, ConfigDict

_LIBRARIES = ("cubesep", "numpy", "ducc0", "numba", "healpy", "astropy", "xarray", "zarr", "dask")


def digest(*parts: Any) -> str:
    """A short, stable name for JSON values."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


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


class Entry(_Record):
    """A product as one run sees it."""

    parts: list[str]
    rows: list[int] | None = None  # which realizations of the joined parts, if not all of them in order
    metadata: dict[str, Any]


class Run(_Record):
    name: str
    finished: str
    recipe: str
    software: dict[str, str]
    products: dict[str, Entry]
    regeneration: dict[str, Any]  # how to draw each simulated ensemble again

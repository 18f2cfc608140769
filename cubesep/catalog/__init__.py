"""Finding and opening the products of one store, or of several. See docs/catalog.md."""

from __future__ import annotations

from typing import Any, overload

from cubesep.catalog.joined import JoinedCatalog
from cubesep.catalog.listing import Product
from cubesep.catalog.runs import Catalog
from cubesep.errors import InputError, unknown_name
from cubesep.store.store import Store

__all__ = ["Catalog", "JoinedCatalog", "Product", "open_catalog"]


@overload
def open_catalog(store: list[Any] | tuple[Any, ...], *, run: str | None = None) -> JoinedCatalog: ...
@overload
def open_catalog(store: Any, *, run: str | None = None) -> Catalog: ...
def open_catalog(store: Any, *, run: str | None = None) -> Catalog | JoinedCatalog:
    """The catalog of a store, or of a list of stores.

    Each is a folder, an s3:// URL, or `{"url": ..., "anon": ..., "profile": ..., "endpoint_url": ...}`.
    """
    is_list = isinstance(store, list | tuple)
    stores = [Store(one) for one in (store if is_list else [store])]
    if not stores:
        raise InputError("the list of stores is empty: name at least one")
    runs = {one: one.runs() for one in stores}
    names = dict.fromkeys(finished.name for listed in runs.values() for finished in listed)
    if run is not None and run not in names:
        raise unknown_name("run", run, names)
    catalogs = [Catalog(one, [each for each in listed if run in (None, each.name)]) for one, listed in runs.items()]
    return JoinedCatalog.of(catalogs) if is_list else catalogs[0]

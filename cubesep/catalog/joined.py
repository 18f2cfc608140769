"""Several stores in one catalog."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cubesep.catalog.listing import Listing, Product, check_search, matches
from cubesep.catalog.runs import Catalog
from cubesep.errors import InputError, UnknownName, unknown_name


class JoinedCatalog(Listing):
    """Products by `<store>:<run>/<product>`. `stores` holds each store's own catalog."""

    def __init__(self, stores: Mapping[str, Catalog]) -> None:
        self.stores = dict(stores)

    @classmethod
    def of(cls, catalogs: Sequence[Catalog]) -> JoinedCatalog:
        """A store is named by the end of its URL: as much of it as tells it from the others."""
        paths = [catalog.url.split("/") for catalog in catalogs]
        stores = {}
        for catalog, path in zip(catalogs, paths, strict=True):
            if paths.count(path) > 1:
                raise InputError(f"{catalog.url} is named twice: keep one")
            length = next(n for n in range(1, len(path) + 2) if sum(one[-n:] == path[-n:] for one in paths) == 1)
            stores["/".join(path[-length:])] = catalog
        return cls(stores)

    def __getitem__(self, name: str) -> Product:
        """The store may be left out of a name that only one store has."""
        for store, catalog in self.stores.items():
            if name.startswith(f"{store}:"):
                return catalog[name.removeprefix(f"{store}:")]
        having = [store for store, catalog in self.stores.items() if name in catalog]
        if len(having) > 1:
            raise UnknownName(f"several stores have {name}: write {' or '.join(f'{one}:{name}' for one in having)}")
        if not having:
            raise unknown_name("product", name, self)
        return self.stores[having[0]][name]

    def __iter__(self) -> Iterator[str]:
        return (f"{store}:{name}" for store, catalog in self.stores.items() for name in catalog)

    def __len__(self) -> int:
        return sum(map(len, self.stores.values()))

    def search(self, **wanted: Any) -> JoinedCatalog:
        """As for one store, with the further key `store`."""
        check_search(wanted, "store")
        place = {"store": wanted.pop("store")} if "store" in wanted else {}
        chosen = {name: one for name, one in self.stores.items() if matches({"store": [name, one.url]}, place)}
        return JoinedCatalog({name: one.search(**wanted) for name, one in chosen.items()})

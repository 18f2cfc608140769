"""What every catalog is: products by name, which can be searched and shown as a table."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any

import xarray as xr

from cubesep.errors import unknown_name
from cubesep.store.lineage import Lineage, lineage_of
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
_COLUMNS = ("kind", "method", "nside", "stokes", "split", "realizations")
_TALLEST_TABLE = "30em"


class Product:
    """One entry of a catalog."""

    def __init__(self, store: Store, entry: Entry, run: Run) -> None:
        self._store, self._entry, self._run = store, entry, run
        self.metadata = entry.metadata

    def read(self) -> xr.Dataset:
        """The lazy Dataset. Computing it raises an error that names any missing or damaged chunk."""
        return self._store.open(self._entry).copy(deep=True)

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """The recipe, settings, inputs and software versions behind each stored part."""
        return [part.provenance.model_dump() for part in self._store.parts(self._entry.parts)]

    def lineage(self) -> Lineage:
        """The products and files that this one was made from, and those that they were made from."""
        return lineage_of(self._store, self._run, self._entry)

    def __repr__(self) -> str:
        return f"Product({self.metadata})"


class Listing(Mapping[str, Product]):
    """Shows as a table, in a terminal and in a notebook."""

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [(name, *(_cell(one.metadata.get(key)) for key in _COLUMNS)) for name, one in self.items()]
        return [("product", *_COLUMNS), *rows]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            return f"<tr>{''.join(f'<{tag} {style}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        style = 'style="text-align: left; white-space: nowrap; padding: 0.2em 0.8em"'
        titles, *rows = self._rows()
        # The two classes keep Jupyter from typesetting a name with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="max-height: {_TALLEST_TABLE}; overflow: auto">'
            f"<table><caption>{len(rows)} product{'s' * (len(rows) != 1)}</caption>"
            f"<thead>{row('th', titles)}</thead><tbody>{''.join(row('td', cells) for cells in rows)}</tbody>"
            "</table></div>"
        )


def check_search(wanted: Mapping[str, Any], *more_keys: str) -> None:
    for key in wanted:
        if key not in (known := (*SEARCH_KEYS, *more_keys)):
            raise unknown_name("search key", key, known)


def matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(_texts(value, key) & _texts(metadata.get(key), key) for key, value in wanted.items())


def _texts(value: Any, key: str) -> set[str]:
    """Values as text, so that 64 from Python and "64" from the command line are alike."""
    items = value if isinstance(value, list | tuple | set) else [] if value is None else [value]
    texts = {str(item).lower() if key in ("kind", "method", "split", "stokes") else str(item) for item in items}
    return {text.removesuffix(".0") for text in texts} if key == "fwhm_arcmin" else texts


def _cell(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else "" if value is None else str(value)

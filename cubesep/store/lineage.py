"""What a product was made from, as the records tell it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cubesep.errors import StoreError
from cubesep.store.records import Entry, Part, Run, key_of
from cubesep.store.store import Store

_FILES_SHOWN = 7


@dataclass(frozen=True, eq=False, repr=False)
class Lineage:
    """A product, with the `files` that it read and the lineage of each of its `inputs`.

    `store` is None for one that tasks made in passing. `remark` says why nothing more is known of a product.
    """

    name: str
    key: str
    store: str | None
    settings: Any = None
    files: list[str] = field(default_factory=list)
    inputs: list[Lineage] = field(default_factory=list)
    remark: str = ""

    def walk(self) -> list[Lineage]:
        """This product and all that it descends from, each once."""
        return list({self: None} | {one: None for parent in self.inputs for one in parent.walk()})

    def __repr__(self) -> str:
        return "\n".join(self._lines("", self.store, set()))

    def _lines(self, indent: str, home: str | None, shown: set[Lineage]) -> Iterator[str]:
        remarks = [f"in {self.store}" * (self.store not in (None, home)), "see above" if self in shown else self.remark]
        remark = "; ".join(filter(None, remarks))
        yield f"{indent}{self.name}" + f"  ({remark})" * bool(remark)
        if self in shown:
            return
        shown.add(self)
        files = self.files
        if len(files) > _FILES_SHOWN:
            files = [files[0], f"... {len(files) - 2} more files ...", files[-1]]
        yield from (f"{indent}  {file}" for file in files)
        for one in self.inputs:
            yield from one._lines(f"{indent}  ", self.store, shown)


def lineage_of(store: Store, run: Run, entry: Entry) -> Lineage:
    listed = {one.key: one for one in run.entries}
    traced: dict[tuple[str, str, str], Lineage] = {}
    part_ids: dict[Store, list[str]] = {}

    def trace(name: str, key: str, home: Store) -> Lineage:
        if (place := (name, key, home.url)) not in traced:
            traced[place] = traced_anew(name, key, home)
        return traced[place]

    def traced_anew(name: str, key: str, home: Store) -> Lineage:
        known = listed.get(key)
        try:
            home = store.home_of(known) if known else home
            if home not in part_ids:
                part_ids[home] = home.part_ids()
        except StoreError as error:
            return Lineage(name, key, known.store.url if known and known.store else home.url, remark=str(error))
        ids = [one for one in part_ids[home] if key_of(one) == key and (not known or one in known.parts)]
        if not (parts := home.parts(ids)):
            return Lineage(name, key, None, remark="not stored")
        is_whole = known and len(parts) == len(known.parts)
        files = _files(parts, home.holders(known) if known and is_whole else None)
        inputs = [trace(*named, home) for named in parts[0].input_keys.items()]
        return Lineage(name, key, home.url, parts[0].provenance.settings, files, inputs)

    return trace(entry.metadata["product"], entry.key, store)


def _files(parts: Sequence[Part], holders: dict[int, Part] | None) -> list[str]:
    """A record notes one file, or one for each split; an ensemble's does so for each realization."""
    urls: list[tuple[int, str]] = []
    for part in parts:
        for number, files in zip(part.tokens or [0], part.provenance.inputs.get("files", ()), strict=False):
            if not holders or holders.get(number) is part:
                urls += [(number, url) for url in (files.values() if isinstance(files, dict) else [files])]
    return [url for _, url in sorted(urls)]

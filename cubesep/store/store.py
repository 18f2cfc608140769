"""A store: immutable parts, the runs that name them, and the catalog derived from both."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import xarray as xr
from pydantic import BaseModel, ValidationError

from cubesep.errors import DamagedProduct, StoreError
from cubesep.location import Location, as_location
from cubesep.store.intake_catalog import render
from cubesep.store.objects import Objects
from cubesep.store.reading import open_parts
from cubesep.store.records import Entry, Part, Provenance, Run, digest, software
from cubesep.store.writing import Writer

FORMAT_VERSION = 1
_MARKER, _CATALOG = "cubesep.json", "catalog.yaml"

Record = TypeVar("Record", bound=BaseModel)


class Store:
    """Opening one checks that it can be reached, and writes nothing."""

    def __init__(self, location: Any, *, must_exist: bool = True) -> None:
        self.objects = Objects(as_location(location))
        self.url = self.objects.location.url
        self._records: dict[str, Any] = {}
        self._opened: dict[Any, xr.Dataset] = {}
        self._sources: dict[Location, Store] = {}
        marker = self.objects.get(_MARKER)
        if marker is None and must_exist:
            raise StoreError(f"{self.url} holds no cubesep store: check the path, or run a recipe into it first")
        if marker is None and self.objects.get(_CATALOG) is not None and self.objects.get(_MARKER) is None:
            raise StoreError(f"{self.url} has a {_CATALOG} that is not cubesep's: choose another place for the store")
        if marker is not None and marker.strip() != _marker():
            raise StoreError(
                f"{self.objects.url(_MARKER)} does not say format {FORMAT_VERSION}: upgrade cubesep to open it"
            )

    def create(self) -> None:
        if self.objects.get(_MARKER) is None:
            self.objects.create(_MARKER, _marker())

    def _load(self, kind: type[Record], keys: Iterable[str]) -> list[Record]:
        """Records never change, so each is fetched once."""
        keys = list(keys)
        new = [key for key in keys if key not in self._records]
        for key, content in zip(new, self.objects.get_all(new), strict=True):
            try:
                self._records[key] = kind.model_validate_json(content)
            except ValidationError:
                raise DamagedProduct(
                    f"{self.objects.url(key)} is damaged: delete it, and run the recipe again"
                ) from None
        return [self._records[key] for key in keys]

    def part_ids(self) -> list[str]:
        return [
            key.removeprefix("records/").removesuffix(".json")
            for key in self.objects.keys("records")
            if key.endswith(".json")
        ]

    def parts(self, ids: Iterable[str]) -> list[Part]:
        return self._load(Part, map(_record_key, ids))

    def finish(self, part_id: str, writer: Writer, tokens: Mapping[int, str] | None, provenance: Provenance) -> Part:
        """Make a fully written part exist. If another run got there first, its part is the one that counts."""
        written = {"path": writer.path, "documents": writer.documents, "blocks": writer.blocks}
        part = Part.model_validate({"id": part_id, "tokens": tokens, "provenance": provenance, **written})
        if self.objects.create(_record_key(part_id), part.model_dump_json().encode()):
            self._records[_record_key(part_id)] = part
        return self.parts([part_id])[0]

    def forget(self, part_id: str) -> None:
        """Withdraw a part's record and keep its chunks, so that the next run recomputes only the damaged ones."""
        self.objects.delete(_record_key(part_id))
        self._records.pop(_record_key(part_id), None)

    def home_of(self, entry: Entry) -> Store:
        """The store that has an entry's parts."""
        if entry.store is None or entry.store == self.objects.location:
            return self
        if entry.store not in self._sources:
            self._sources[entry.store] = Store(entry.store)
        return self._sources[entry.store]

    def whole_home_of(self, entry: Entry) -> Store:
        """The same, having checked that the parts are still there."""
        home = self.home_of(entry)
        if any(key not in home._records and home.objects.get(key) is None for key in map(_record_key, entry.parts)):
            raise StoreError(
                f"{entry.metadata['product']} has been pruned from {home.url}, or withdrawn as damaged: "
                "run the recipe that made it again"
            )
        return home

    def holders(self, entry: Entry) -> dict[int, Part]:
        """The part that holds each realization of an ensemble."""
        stored = [(number, part) for part in self.home_of(entry).parts(entry.parts) for number in part.tokens or ()]
        return dict(stored if entry.rows is None else (stored[row] for row in entry.rows))

    def open(self, entry: Entry) -> xr.Dataset:
        if entry.store is not None:
            return self.whole_home_of(entry).open(entry.model_copy(update={"store": None}))
        key = (tuple(entry.parts), entry.rows and tuple(entry.rows))
        if key not in self._opened:
            self._opened[key] = open_parts(self.objects, self.parts(entry.parts), entry.rows)
        return self._opened[key]

    def _run_keys(self) -> list[str]:
        return [key for key in self.objects.keys("runs") if key.endswith(".json")]

    def _listing(self) -> tuple[list[str], list[str]]:
        return self._run_keys(), self.part_ids()

    def _last_runs(self, run_keys: list[str]) -> list[Run]:
        latest: dict[str, Run] = {}
        for run in self._load(Run, run_keys):
            latest.pop(run.name, None)
            latest[run.name] = run
        return list(latest.values())

    def _runs(self, run_keys: list[str], part_ids: list[str]) -> list[Run]:
        stored, runs = set(part_ids), []
        for run in self._last_runs(run_keys):
            complete = {name: entry for name, entry in run.products.items() if stored.issuperset(entry.parts)}
            runs.append(run.model_copy(update={"products": complete}))
        return runs

    def last_runs(self) -> list[Run]:
        """As `runs`, but with the products too that have since been withdrawn as damaged."""
        return self._last_runs(self._run_keys())

    def runs(self) -> list[Run]:
        """The latest finished run of each name, oldest first, with the products that are complete."""
        return self._runs(*self._listing())

    def record_run(
        self,
        name: str,
        recipe: str,
        products: Mapping[str, Entry],
        regeneration: dict[str, Any],
        borrowed: Mapping[str, Entry] | None = None,
    ) -> None:
        """Note a finished run, unless it only repeats the last one, and bring the catalog up to date."""
        run_keys = self._run_keys()
        last = self._load(Run, run_keys[-1:])
        content = {"name": name, "recipe": recipe, "products": dict(products), "regeneration": regeneration}
        content["borrowed"] = dict(borrowed or {})
        if not last or any(getattr(last[0], key) != value for key, value in content.items()):
            finished = datetime.now(UTC).isoformat(timespec="seconds")
            run = Run.model_validate({**content, "finished": finished, "software": software()})
            # Numbered, not timed: the clocks of two machines need not agree on which run came last.
            number = int(run_keys[-1].removeprefix("runs/").partition("-")[0]) + 1 if run_keys else 1
            self.objects.create(f"runs/{number:08d}-{uuid.uuid4().hex[:8]}.json", run.model_dump_json().encode())
        self.publish()

    def publish(self) -> None:
        """Derive catalog.yaml from the records, again and again until no other run has added any meanwhile."""
        published, listing = None, self._listing()
        while listing != published:
            runs = self._runs(*listing)
            needed = {part for run in runs for entry in run.products.values() for part in entry.parts}
            catalog = render(runs, {part.id: part.path for part in self.parts(needed)})
            if catalog != self.objects.get(_CATALOG):
                self.objects.put_all({_CATALOG: catalog})
            published, listing = listing, self._listing()

    def known_headers(self) -> dict[str, Any]:
        """What earlier runs learnt from the headers of input files, by each file's identity."""
        keys = self.objects.keys("headers")
        notes = [note.decode(errors="replace") for note in self.objects.get_all(keys)]
        # A note is named by its content. If it no longer matches, those headers are simply read again.
        groups = [group for note in notes if f"headers/{digest(note)}.json" in keys for group in json.loads(note)]
        return {identity: header for header, identities in groups for identity in identities}

    def remember_headers(self, headers: Mapping[str, Any]) -> None:
        alike: dict[Any, list[str]] = {}
        for identity, header in headers.items():
            alike.setdefault(header, []).append(identity)
        if alike:
            note = json.dumps(list(alike.items()))
            self.objects.put_all({f"headers/{digest(note)}.json": note.encode()})


def _marker() -> bytes:
    return json.dumps({"format": FORMAT_VERSION}).encode()


def _record_key(part_id: str) -> str:
    return f"records/{part_id}.json"

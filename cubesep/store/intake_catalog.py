"""catalog.yaml: the store as plain intake sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from cubesep.store.records import Entry, Run, digest

_OPEN = {"chunks": {}, "consolidated": False}
_JOIN = {
    "combine": "nested",
    "concat_dim": "realization",
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "override",
}


def entries_of(runs: Sequence[Run]) -> tuple[dict[str, Entry], dict[str, str]]:
    """Entries named `<run>/<product>`, and the plain names.

    These follow the last run that has the method, or for inputs the last run. So they never mix two solutions.
    """
    entries = {f"{run.name}/{product}": entry for run in runs for product, entry in run.products.items()}
    last_with = {entry.metadata.get("label"): run for run in runs for entry in run.products.values()}
    aliases = {
        product: f"{run.name}/{product}"
        for label, run in last_with.items()
        for product, entry in run.products.items()
        if entry.metadata.get("label") == label
    }
    return entries, aliases


def render(runs: Sequence[Run], paths: Mapping[str, str]) -> bytes:
    """The catalog of `runs`, oldest first, given the path of each part."""
    entries, aliases = entries_of(runs)
    data, readers = {}, {}
    for name, entry in entries.items():
        urls = [f"{{CATALOG_DIR}}/{paths[part]}" for part in entry.parts]
        token = f"data_{digest(urls)}"
        source = {"url": urls if len(urls) > 1 else urls[0], "storage_options": "{STORAGE_OPTIONS}"}
        data[token] = _described({"datatype": "intake.readers.datatypes:Zarr", "kwargs": source}, {})
        reader = {"reader": "intake.readers.readers:XArrayDatasetReader"}
        options: dict[str, Any] = {"data": f"{{data({token})}}", **_OPEN, **(_JOIN if len(urls) > 1 else {})}
        if entry.rows is not None:
            opening = [f"{{func({reader['reader']})}}", [], options]
            picking = [
                "{func(intake.readers.transform:Method)}",
                [],
                {"method_name": "isel", "realization": entry.rows},
            ]
            reader = {"reader": "intake.readers.convert:Pipeline"}
            options = {"steps": [opening, picking], "out_instances": ["xarray:Dataset"] * 2}
        readers[name] = _described({**reader, "output_instance": "xarray:Dataset", "kwargs": options}, entry.metadata)
    catalog = _described({"version": 2, "aliases": aliases, "data": data, "entries": readers}, {})
    return yaml.dump(catalog, Dumper=_PlainDumper, sort_keys=False, default_flow_style=None, width=200).encode()


def _described(node: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {**node, "metadata": dict(metadata), "user_parameters": {}}


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

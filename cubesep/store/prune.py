"""Finding the products that nothing needs any more, and deleting them. See docs/store.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cubesep.store.claims import Claim, claims_in, pruning, withdraw
from cubesep.store.records import INPUT_KINDS, Part, Run, key_of
from cubesep.store.store import Store

_OBJECT = re.compile(r"(?P<path>products/(?P<kind>[^/]+)-(?P<key>[0-9a-f]{24})/[^/]+\.zarr)/.+")
_DELETERS = 16


@dataclass
class Group:
    """One Zarr group of a store. It has no `part` if it was never finished, or is the second copy of a fit."""

    path: str
    kind: str
    key: str
    part: Part | None = None
    objects: list[str] = field(default_factory=list)
    size: int = 0


@dataclass(frozen=True)
class Survey:
    superseded: list[Group]
    spared_inputs: list[Group]
    unfinished: list[Claim]
    abandoned: list[str]


@dataclass(frozen=True)
class Pruner:
    """Input cubes go only with `inputs`, as other stores may read them; never those that the stores `used_by` do.

    An unfinished run keeps its products, unless it started over `abandoned_days` ago.
    """

    store: Store
    inputs: bool = False
    used_by: Sequence[Store] = ()
    abandoned_days: float | None = None

    def survey(self) -> Survey:
        """What `delete` would do. This writes nothing."""
        return self._judged(_groups(self.store))

    def delete(self) -> Survey:
        """Delete what is superseded, and say what that was."""
        objects, first = self.store.objects, self.survey()
        with pruning(objects, {group.key for group in first.superseded}):
            announced = {group.path for group in first.superseded}
            survey = self._judged(group for group in _groups(self.store) if group.path in announced)
            self.store.publish()  # in case a run died between its record and the catalog
            # Records go first, so that a prune that is cut short leaves no product with holes.
            for group in survey.superseded:
                if group.part:
                    self.store.forget(group.part.id)
            with ThreadPoolExecutor(_DELETERS) as pool:
                list(pool.map(objects.delete, [key for group in survey.superseded for key in group.objects]))
            for group in survey.superseded if objects.location.is_local else ():
                _remove_empty_folders(Path(objects.url(group.path)).parent)
                _remove_empty_folders(Path(objects.url(f"records/{group.key}")))
            withdraw(objects, survey.abandoned)
        return Survey(survey.superseded, first.spared_inputs, survey.unfinished, survey.abandoned)

    def _judged(self, groups: Iterable[Group]) -> Survey:
        # Groups, then claims, then runs: a run claims before it writes, and is listed before its claim goes.
        groups, claims, now = list(groups), claims_in(self.store.objects), datetime.now(UTC)
        age_days = {key: (now - claim.started).total_seconds() / 86400 for key, claim in claims.items()}
        abandoned = [key for key in claims if self.abandoned_days is not None and age_days[key] > self.abandoned_days]
        unfinished = [claim for key, claim in claims.items() if key not in abandoned]
        others = [claim for other in self.used_by for claim in claims_in(other.objects).values()]
        kept_whole = {key for claim in (*unfinished, *others) for key in claim.keys}
        kept_whole |= {entry.key for other in self.used_by for run in other.last_runs() for entry in run.taken}
        runs, part_ids = self.store.last_runs(), self.store.part_ids()
        kept_whole |= {entry.key for run in runs for entry in run.taken}
        parts: dict[str, list[Part]] = {}
        for part in self.store.parts(part_ids):
            parts.setdefault(key_of(part.id), []).append(part)
        kept_whole |= _ancestors(kept_whole, parts)
        for run in runs:
            own = {entry.key for entry in run.products.values()}
            kept_whole |= _ancestors(own, parts) - own
        listed = _listed(runs)
        unneeded = [
            group
            for group in groups
            if group.key not in kept_whole
            and (group.key not in listed or _is_replaced(group, listed[group.key], parts.get(group.key, [])))
        ]
        spared = [group for group in unneeded if group.kind in INPUT_KINDS and not self.inputs]
        superseded = [group for group in unneeded if group.kind not in INPUT_KINDS or self.inputs]
        return Survey(superseded, spared, unfinished, abandoned)


def _groups(store: Store) -> list[Group]:
    """Anything else under the store's root is not for a prune to judge."""
    filesystem, root = store.objects.location.filesystem()
    with store.objects.location.explained():
        found = filesystem.find(f"{root}/products", detail=True)
    groups: dict[str, Group] = {}
    for path, details in found.items():
        if (match := _OBJECT.fullmatch(path[len(root) + 1 :])) and details["type"] == "file":
            group = groups.setdefault(match["path"], Group(match["path"], match["kind"], match["key"]))
            group.objects.append(match[0])
            group.size += details["size"]
    for part in store.parts(store.part_ids()):
        if match := _OBJECT.fullmatch(f"{part.path}/zarr.json"):
            groups.setdefault(part.path, Group(part.path, match["kind"], match["key"])).part = part
    return [groups[path] for path in sorted(groups)]


def _listed(runs: Iterable[Run]) -> dict[str, set[str]]:
    """The parts that the runs list, by key."""
    listed: dict[str, set[str]] = {}
    for entry in (entry for run in runs for entry in run.products.values()):
        listed.setdefault(entry.key, set()).update(entry.parts)
    return listed


def _ancestors(keys: set[str], parts: dict[str, list[Part]]) -> set[str]:
    found: set[str] = set()
    while keys := {one for key in keys for part in parts.get(key, ()) for one in part.input_keys.values()} - found:
        found |= keys
    return found


def _is_replaced(group: Group, listed: set[str], parts: Sequence[Part]) -> bool:
    """Whether the listed parts of a product stand in for all that another of its groups holds."""
    serving = [part for part in parts if part.id in listed]
    if len(serving) < len(listed):  # one was withdrawn as damaged, and awaits its repair
        return False
    if group.part is None:
        return all(part.tokens is None and part.path != group.path for part in serving)
    numbers = {number for part in serving for number in part.tokens or ()}
    return group.part.id not in listed and numbers.issuperset(group.part.tokens or ())


def _remove_empty_folders(root: Path) -> None:
    for folder in sorted([root, *root.rglob("*")], reverse=True):
        with suppress(OSError):
            folder.rmdir()

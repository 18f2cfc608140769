"""How runs and `prune` keep out of each other's way.

A run writes its claim, and then looks for a prune's notice. A prune writes its notice, and then looks for claims.
So of two that overlap, at least one sees the other, and no clocks need agree.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from cubesep.errors import DamagedProduct, InputError, StoreError
from cubesep.store.objects import Objects
from cubesep.store.records import digest
from cubesep.store.store import Store

_NOTICE = "pruning.json"


class Claim(BaseModel):
    """The keys of the products that an unfinished run reads or writes."""

    run: str
    keys: list[str]
    started: datetime


def claims_in(objects: Objects) -> dict[str, Claim]:
    """By object. A claim that goes while they are being read has left a listed run, or another claim, behind."""
    claims: dict[str, Claim] = {}
    seen: set[str] = set()
    while unread := [key for key in objects.keys("claims") if key.endswith(".json") and key not in seen]:
        seen.update(unread)
        for key in unread:
            try:
                if (content := objects.get(key)) is not None:
                    claims[key] = Claim.model_validate_json(content)
            except ValidationError:
                raise DamagedProduct(f"{objects.url(key)} is damaged: delete it once no run is going") from None
    return claims


def stake(store: Store, run: str, recipe: str, keys: Iterable[str], reused: Iterable[str]) -> Callable[[bool], None]:
    """Claim products for a run that counts on the parts `reused`.

    Call the result when the run has succeeded, saying whether it was the whole run. One that fails keeps its claim,
    and so whatever it needs to resume. That of a job with only some realizations waits for the whole run.
    """
    objects, own = store.objects, f"claims/{uuid.uuid4().hex}.json"
    claim = Claim(run=run, keys=sorted(keys), started=datetime.now(UTC))
    waiting = f"claims/waiting-{digest(recipe)}"
    earlier_jobs = [key for key in objects.keys("claims") if key.startswith(waiting)]
    objects.put_all({own: (content := claim.model_dump_json().encode())})
    if set(json.loads(objects.get(_NOTICE) or "[]")).intersection(claim.keys):
        withdraw(objects, [own])
        raise StoreError(f"products that this run needs are being pruned: {_wait_for_prune(objects)}")
    if not set(store.part_ids()).issuperset(reused):
        withdraw(objects, [own])
        raise StoreError(f"products were deleted from {store.url} while this run was starting: run it again")

    def release(is_whole: bool) -> None:
        if not is_whole:
            objects.put_all({f"{waiting}-{uuid.uuid4().hex}.json": content})
        withdraw(objects, [own, *earlier_jobs * is_whole])

    return release


def withdraw(objects: Objects, keys: Iterable[str]) -> None:
    for key in keys:
        with suppress(InputError):  # another run has deleted it
            objects.delete(key)


@contextmanager
def pruning(objects: Objects, keys: Iterable[str]) -> Iterator[None]:
    """While this lasts, no run that needs one of these products starts, and no other prune."""
    if not objects.create(_NOTICE, json.dumps(sorted(keys)).encode()):
        raise StoreError(f"the store is being pruned already: {_wait_for_prune(objects)}")
    try:
        yield
    finally:
        objects.delete(_NOTICE)


def _wait_for_prune(objects: Objects) -> str:
    return f"try again when that has ended, or if it was killed, delete {objects.url(_NOTICE)}"

"""Reading a whole store to find what is missing or damaged."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from cubesep.errors import DamagedProduct
from cubesep.store.reading import faults_of
from cubesep.store.store import Store

_READERS = 4


def verify(store: Store) -> dict[str, list[str]]:
    """The faults of each finished part, by its id; an empty list where it is sound."""

    def faults(part_id: str) -> list[str]:
        try:
            (part,) = store.parts([part_id])
        except DamagedProduct as error:
            return [str(error)]
        return [f"{part.provenance.product}: {fault}" for fault in dict.fromkeys(faults_of(store.objects, part))]

    ids = store.part_ids()
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(ids, pool.map(faults, ids), strict=True))

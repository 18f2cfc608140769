"""Reading that never takes a missing or damaged object for data."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import google_crc32c
from zarr.abc.store import Store as ZarrStore
from zarr.storage import WrapperStore

from cubesep.errors import DamagedProduct
from cubesep.location import Location

# The CRC-32C of any bytes that end with their own CRC-32C.
_RESIDUE = 0x48674BC7
_REPAIR = "`cubesep verify STORE --forget-damaged` lets the next run recompute it"


def checksum(content: Any) -> int:
    return int(google_crc32c.value(content))


class CheckedStore(WrapperStore[ZarrStore]):
    """Raises an error that names the object. `documents` holds the checksum of each zarr.json."""

    def __init__(self, store: ZarrStore, location: Location, documents: Mapping[str, int]) -> None:
        super().__init__(store)
        self._location, self._documents = location, documents

    def _with_store(self, store: ZarrStore) -> Self:
        return type(self)(store, self._location, self._documents)

    async def _open(self) -> None:
        """Nothing to do: a missing folder shows as its first missing object."""

    _ensure_open = _open

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        is_chunk = key.partition("/")[2].partition("/")[0] == "c"
        value = None
        with self._location.explained(), suppress(FileNotFoundError):  # the whole folder may be gone
            value = await self._store.get(key, prototype, byte_range)
        if is_chunk or key in self._documents:
            if value is None:
                raise DamagedProduct(f"{self._location.url}/{key} is missing; {_REPAIR}")
            if checksum(value.as_numpy_array()) != (_RESIDUE if is_chunk else self._documents[key]):
                raise DamagedProduct(f"{self._location.url}/{key} is damaged; {_REPAIR}")
        return value

    async def list_dir(self, prefix: str) -> Any:
        # From the record, not from a listing, in which a deleted array would simply not appear.
        for name in sorted({key.partition("/")[0] for key in self._documents} if not prefix else ()):
            yield name

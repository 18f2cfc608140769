"""Writing a lazy Dataset: the client writes its skeleton, and the tasks that make its blocks write the rest."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import MemoryStore, StorePath

from cubesep.errors import DamagedProduct, StoreError
from cubesep.location import Location
from cubesep.store.checked import CheckedStore, checksum
from cubesep.store.objects import Objects

_LARGEST_CHUNK_BYTES = 16 << 20


class Writer:
    """One Zarr group on its way into a store. No chunk is shared between tasks, so each write is atomic."""

    def __init__(self, objects: Objects, path: str, dataset: xr.Dataset) -> None:
        self.path, self._objects = path, objects
        self._location = objects.location.at(objects.url(path))
        dataset = dataset.unify_chunks()
        self._lazy = {
            str(name): _regular(value.data) for name, value in dataset.data_vars.items() if value.chunks is not None
        }
        self._chunks = _chunk_shapes(dataset, self._lazy)
        self._skeleton = _skeleton(dataset, self._chunks)
        self.documents = {key: checksum(value) for key, value in self._skeleton.items() if key.endswith("zarr.json")}
        self.blocks = {name: list(array.chunksize) for name, array in self._lazy.items() if array.ndim}
        self._earlier_bytes = 0

    def start(self) -> dict[str, da.Array]:
        """Write the skeleton. For each variable with chunks from an earlier try, give flags of its intact blocks."""
        sizes = self._objects.sizes(self.path)
        self._earlier_bytes = sum(sizes.values())
        earlier = {key.removeprefix(f"{self.path}/").partition("/c/")[0] for key in sizes}
        self._objects.put_all({f"{self.path}/{key}": value for key, value in self._skeleton.items()})
        checked = CheckedStore(self._objects.zarr_store(self.path, read_only=True), self._location, {})
        return {
            name: da.map_blocks(
                _is_intact, open_array(checked, name, self._skeleton), array.chunksize, **_flags(array, f"check-{name}")
            )
            for name, array in self._lazy.items()
            if name in earlier
        }

    def writes(self, intact: Mapping[str, np.ndarray]) -> list[da.Array]:
        """Arrays whose computation stores the blocks that are not `intact`."""
        store, writes = self._objects.zarr_store(self.path, read_only=False), []
        for name, array in self._lazy.items():
            target = open_array(store, name, self._skeleton)
            flags = array.map_blocks(
                _write_block, target, array.chunksize, self._location, **_flags(array, f"write-{name}")
            )
            if name not in intact or not intact[name].any():
                writes.append(flags)
                continue
            for others in np.ndindex(array.numblocks[1:]) if array.ndim else ():
                if rows := np.flatnonzero(~intact[name][(slice(None), *others)]).tolist():
                    writes.append(flags.blocks[(rows, *others)])
        return writes

    def confirm(self) -> int:
        """Check from here that every chunk arrived: a worker may see another disk or endpoint under the same name.

        Give the bytes that the group has gained since `start`.
        """
        sizes = self._objects.sizes(self.path)
        stored = {key.removeprefix(f"{self.path}/") for key in sizes}
        for name, array in self._lazy.items():
            counts = [-(-size // step) for size, step in zip(array.shape, self._chunks[name], strict=True)]
            if not stored.issuperset("/".join([name, "c", *map(str, index)]) for index in np.ndindex(*counts)):
                raise StoreError(
                    f"{self._location.url}: what the workers wrote cannot be seen from here; "
                    "use a store that the client and all workers share, such as s3://bucket/prefix"
                )
        return sum(sizes.values()) - self._earlier_bytes


def open_array(store: Any, name: str, documents: Mapping[str, bytes]) -> zarr.Array:
    """An array from its metadata, with no request. Chunks that equal the fill value are stored too."""
    metadata = json.loads(documents[f"{name}/zarr.json"])
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store, name), {"write_empty_chunks": True}))


def region(block_id: tuple[int, ...], block_shape: Any) -> tuple[slice, ...]:
    return tuple(slice(index * size, (index + 1) * size) for index, size in zip(block_id, block_shape, strict=True))


def _flags(array: da.Array, task_name: str) -> dict[str, Any]:
    """Options for one flag per block. The name is unique, so that a cluster never takes an earlier result for it."""
    chunks = tuple((1,) * count for count in array.numblocks)
    return {"chunks": chunks, "meta": np.empty((0,) * array.ndim, bool), "name": f"{task_name}-{uuid.uuid4().hex}"}


def _write_block(
    block: np.ndarray, target: zarr.Array, block_shape: Any, location: Location, block_id: Any = None
) -> np.ndarray:
    where = region(block_id, block_shape)
    expected = tuple(len(range(size)[part]) for size, part in zip(target.shape, where, strict=True))
    if block.shape != expected or block.dtype != target.dtype:  # Zarr would broadcast or cast it silently
        raise ValueError(f"a block of {target.path} is {block.dtype}{block.shape}, not {target.dtype}{expected}")
    with location.explained():
        target[where] = block
    return np.ones((1,) * block.ndim, bool)


def _is_intact(source: zarr.Array, block_shape: Any, block_id: Any = None) -> np.ndarray:
    try:
        source[region(block_id, block_shape)]
    except DamagedProduct:
        return np.zeros((1,) * source.ndim, bool)
    return np.ones((1,) * source.ndim, bool)


def _regular(array: da.Array) -> da.Array:
    return array.rechunk(array.chunksize)


def _chunk_shapes(dataset: xr.Dataset, lazy: Mapping[str, da.Array]) -> dict[str, tuple[int, ...]]:
    """Blocks, divided along their whole axes until a chunk is a convenient object; alike in every variable."""
    sizes = dict(dataset.sizes)
    for name, array in lazy.items():
        shape = list(array.chunksize)
        for axis, dim in enumerate(dataset[name].dims):
            if array.numblocks[axis] == 1:
                others = math.prod(shape) // shape[axis] * array.dtype.itemsize
                pieces = -(-shape[axis] // max(1, _LARGEST_CHUNK_BYTES // others))
                shape[axis] = -(-shape[axis] // pieces)
            sizes[dim] = min(sizes[dim], shape[axis])
    return {
        str(name): variable.shape if name in dataset.indexes else tuple(sizes[dim] for dim in variable.dims)
        for name, variable in dataset.variables.items()
    }


def _skeleton(dataset: xr.Dataset, chunks: Mapping[str, tuple[int, ...]]) -> dict[str, bytes]:
    """All the metadata, and the chunks of whatever is already in memory."""
    hollow, encoding = dataset.drop_encoding(), {}
    for name, variable in dataset.variables.items():
        # Maps are noise to a compressor, but masks and flags shrink a thousandfold.
        squeezable = variable.dtype == bool or name == "mask"
        options: dict[str, Any] = {"compressors": [ZstdCodec(level=1)] * squeezable + [Crc32cCodec()]}
        if variable.dtype.kind in "fc":
            options |= {
                "fill_value": variable.dtype.type("nan" if variable.dtype.kind == "f" else "nan+nanj"),
                "_FillValue": None,
            }
        if variable.ndim:
            options["chunks"] = chunks[str(name)]
        if variable.chunks is not None:
            hollow[name] = variable.copy(data=da.empty(variable.shape, dtype=variable.dtype, chunks=-1))
        encoding[name] = options
    contents: dict[str, Any] = {}
    hollow.drop_encoding().to_zarr(
        MemoryStore(contents), mode="w", encoding=encoding, zarr_format=3, consolidated=False, compute=False,
        safe_chunks=False, write_empty_chunks=True,
    )  # fmt: skip
    return {key: value.to_bytes() for key, value in contents.items()}

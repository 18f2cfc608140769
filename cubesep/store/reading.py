"""Opening stored parts as one lazy Dataset, and checking them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from cubesep.cube.lazy import from_blocks
from cubesep.errors import DamagedProduct
from cubesep.store.checked import CheckedStore
from cubesep.store.objects import Objects
from cubesep.store.records import Part, digest
from cubesep.store.writing import region


def _checked(objects: Objects, part: Part) -> CheckedStore:
    location = objects.location.at(objects.url(part.path))
    return CheckedStore(objects.zarr_store(part.path, read_only=True), location, part.documents)


def open_parts(objects: Objects, parts: Sequence[Part], rows: Sequence[int] | None) -> xr.Dataset:
    """The parts joined along `realization`, of which `rows` are kept. A block is read by one task."""
    stores = [_checked(objects, part) for part in parts]
    dataset = xr.open_zarr(stores[0], chunks=None, consolidated=False, zarr_format=3).drop_encoding()
    members = [(index, row, number) for index, part in enumerate(parts) for row, number in enumerate(part.tokens or ())]
    members = members if rows is None else [members[row] for row in rows]
    lazy = {}
    for name, block_shape in parts[0].blocks.items():
        if not block_shape:  # a single value is read at once, so that graphs can depend on it
            continue
        arrays, variable = (
            [zarr.open_array(store, path=name, mode="r", zarr_format=3) for store in stores],
            dataset[name],
        )
        shape = (len(members), *variable.shape[1:]) if members else variable.shape
        if members:
            block_shape = [max(part.blocks[name][0] for part in parts), *block_shape[1:]]
        token = digest(objects.location.url, [part.path for part in parts], rows)
        pieces = partial(_pieces, arrays, members, block_shape)
        chunks = da.core.normalize_chunks(tuple(block_shape), shape)
        lazy[name] = (
            variable.dims,
            from_blocks(_read, pieces, chunks, variable.dtype, f"read-{name}-{token}"),
            variable.attrs,
        )
    small = dataset.drop_vars(lazy).load()
    if members:
        small = small.drop_vars("realization").assign_coords(realization=[number for _, _, number in members])
    texts = {name: value.values.astype(object) for name, value in small.coords.items() if value.dtype.kind == "T"}
    return small.assign_coords(texts).assign(lazy)


def _pieces(
    arrays: Sequence[zarr.Array], members: Sequence[tuple[int, int, int]], block_shape: Sequence[int], *block_id: int
) -> list[tuple[zarr.Array, tuple[slice, ...]]]:
    """The regions of stored arrays that make up one block."""
    where = region(block_id, block_shape)
    if not members:
        return [(arrays[0], where)]
    pieces = []
    for (part, _), run in itertools.groupby(
        enumerate(members[where[0]]), lambda item: (item[1][0], item[1][1] - item[0])
    ):
        rows = [member[1] for _, member in run]
        pieces.append((arrays[part], (slice(rows[0], rows[-1] + 1), *where[1:])))
    return pieces


def _read(pieces: Sequence[tuple[zarr.Array, tuple[slice, ...]]]) -> np.ndarray:
    blocks = [np.asarray(array[where]) for array, where in pieces]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def faults_of(objects: Objects, part: Part) -> Iterator[str]:
    """Read every object of a part, and describe each one that is missing or damaged."""
    store = _checked(objects, part)
    for document in part.documents:
        try:
            node: Any = zarr.open(store, path=document.rpartition("/")[0], mode="r", zarr_format=3)
        except DamagedProduct as error:
            yield str(error)
            continue
        for chunk in np.ndindex(node.cdata_shape if node.ndim else ()) if isinstance(node, zarr.Array) else ():
            try:
                node[region(chunk, node.chunks)]
            except DamagedProduct as error:
                yield str(error)

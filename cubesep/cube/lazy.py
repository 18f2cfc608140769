"""Dask arrays of maps, built so that a batch's read, transforms and write fuse into one task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask._task_spec import convert_legacy_graph
from dask.base import tokenize
from dask.blockwise import BlockwiseDepDict, blockwise, optimize_blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, GraphNode

from cubesep.cube.standard import standard_mask
from cubesep.errors import InputError
from cubesep.sphere.alm import alm_size
from cubesep.sphere.healpix import analyse, npix_of, synthesize

_BATCH_BYTES = 32 << 20
_LARGEST_BATCH = 8


def batch_size(values_per_map: Iterable[int]) -> int:
    """How many realizations one task takes, given the size of each channel's maps: a power of two."""
    fitting = max(1, _BATCH_BYTES // (4 * sum(values_per_map)))
    return min(_LARGEST_BATCH, 1 << (fitting.bit_length() - 1))


def batches(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def from_blocks(
    make: Callable[[Any], np.ndarray],
    argument_of: Callable[..., Any],
    chunks: tuple[tuple[int, ...], ...],
    dtype: Any,
    name: str,
) -> da.Array:
    """An array whose block (i, j, ...) is `make(argument_of(i, j, ...))`. A task carries only its own argument."""
    counts = tuple(len(sizes) for sizes in chunks)
    arguments = {index: _Opaque(argument_of(*index)) for index in np.ndindex(counts)}
    axes = tuple(range(len(chunks)))
    layer = blockwise(_Opaque.feed, name, axes, make, None, BlockwiseDepDict(arguments, counts), axes, numblocks={})
    return da.Array(
        HighLevelGraph.from_collections(name, layer), name, chunks, meta=np.empty((0,) * len(chunks), dtype)
    )


class _Opaque:
    """Keeps Dask from reading an argument's tuples and strings as tasks and keys."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def feed(make: Callable[[Any], np.ndarray], argument: _Opaque) -> np.ndarray:
        return make(argument.value)


def map_rows(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arrays: Any, **fixed: Any
) -> da.Array:
    """Map a function over blocks (..., rows, values), each whole in its last two axes, giving blocks (..., *shape).

    The first array sets the leading chunks. A delayed value among `arrays` goes whole to every call.
    """
    leading = arrays[0].chunks[:-2]
    # Dask fuses layers only if no axis is contracted, so the last two keep their names and change their sizes.
    axes = tuple(range(len(leading) + len(shape)))
    arguments: list[Any] = []
    for array in arrays:
        lazy = isinstance(array, da.Array)
        arguments += [array.rechunk((*leading, -1, -1)), axes[: array.ndim]] if lazy else [array, None]
    sizes = dict(enumerate(shape, len(leading)))
    return da.blockwise(
        function,
        axes,
        *arguments,
        adjust_chunks={axis: size for axis, size in sizes.items() if axis < arrays[0].ndim},
        new_axes={axis: size for axis, size in sizes.items() if axis >= arrays[0].ndim},
        align_arrays=False,
        meta=np.empty((0,) * len(axes), dtype),
        name=f"{function.__name__.strip('_')}-{tokenize(function, shape, arrays, fixed)}",
        **fixed,
    )


def self_contained(array: da.Array) -> da.Array:
    """The same array, in which each block's task itself makes whatever no other block needs.

    Two passes over an ensemble then read it twice. Sharing the reads would hold every map until the second pass.
    """
    outputs = list(flatten(array.__dask_keys__()))
    if len(outputs) == 1:
        return array
    graph = convert_legacy_graph(dict(optimize_blockwise(array.dask, keys=outputs).cull(set(outputs))))
    users = Counter(dependency for node in graph.values() for dependency in node.dependencies)
    name, fused = f"{array.name}-whole", {}
    for output in outputs:
        private = [graph.pop(output)]
        for node in private:
            private += [graph.pop(key) for key in node.dependencies if users[key] == 1 and key in graph]
        key = (name, *output[1:])
        fused[key] = GraphNode.fuse(*private, Alias(key, output), key=key)
    return da.Array(HighLevelGraph.from_collections(name, graph | fused), name, array.chunks, meta=array)


def task(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """One delayed call, named by its arguments, so that equal calls run once."""
    return dask.delayed(function, pure=True)(*arguments, **options)


def whole_block(array: da.Array) -> Any:
    """An array as one delayed value, still sharing its tasks with other users."""
    return array.rechunk(-1).to_delayed(optimize_graph=False).item()


def lazy_mask(mask: Any, source: str) -> Any:
    """A user's mask (cell), or None, as a task's argument. One that is in memory is checked at once."""
    values = mask.data if isinstance(mask, xr.DataArray) else mask
    if isinstance(values, da.Array):
        return task(standard_mask, whole_block(values), source)
    return None if values is None else dask.delayed(standard_mask(values, source), pure=True)


def as_lazy(maps: xr.DataArray) -> da.Array:
    """Maps as a Dask array with whole skies in each block."""
    if isinstance(maps.data, da.Array):
        return maps.data.rechunk({maps.ndim - 2: -1, maps.ndim - 1: -1})
    return da.from_array(maps.values, chunks=(1,) * (maps.ndim - 2) + (-1, -1))


def harmonics(maps: xr.DataArray, lmax: int, fields: int, source: str) -> da.Array:
    """Coefficients (..., field, lm) of the first `fields` of T, E, B. Equal calls share their tasks."""
    shape = (fields, alm_size(lmax))
    return map_rows(_analyse_whole_sky, shape, np.complex64, as_lazy(maps), lmax=lmax, fields=fields, source=source)


def _analyse_whole_sky(maps: np.ndarray, *, lmax: int, fields: int, source: str) -> np.ndarray:
    alm = analyse(maps[..., :fields, :], lmax)
    if not np.isfinite(alm[..., :3]).all():
        raise InputError(
            f"{source} has a large unobserved area; separation needs the whole sky, apart from small holes: "
            "leave the channel out, or give full-sky maps and a mask"
        )
    return alm


def maps_of(alm: da.Array, nside: int) -> da.Array:
    return map_rows(synthesize, (alm.shape[-2], npix_of(nside)), np.float32, alm, nside=nside)

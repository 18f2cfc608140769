"""Dask arrays of maps, built so that a batch's read, transforms and write fuse into one task."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.blockwise import BlockwiseDep, blockwise
from dask.highlevelgraph import HighLevelGraph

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
    calls = _BlockCalls(make, argument_of, tuple(map(len, chunks)), name)
    axes = tuple(range(len(chunks)))
    layer = blockwise(operator.call, name, axes, calls, axes, numblocks={})
    meta = np.empty((0,) * len(chunks), dtype)
    return da.Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=meta)


class _BlockCalls(BlockwiseDep):
    """The call that makes each block, worked out only when Dask asks for it."""

    produces_tasks = False

    def __init__(self, make: Any, argument_of: Any, numblocks: tuple[int, ...], name: str) -> None:
        self.make, self.argument_of, self.numblocks, self.name = make, argument_of, numblocks, name

    def __getitem__(self, index: tuple[int, ...]) -> Callable[[], np.ndarray]:
        return partial(self.make, self.argument_of(*index))

    def __dask_tokenize__(self) -> str:
        return self.name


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

"""Dask arrays of maps, built so that a batch's read, transforms and write fuse into one task."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.blockwise import BlockwiseDep, blockwise
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.utils import funcname

from cubesep.cube.standard import standard_mask
from cubesep.errors import InputError
from cubesep.sphere.alm import alm_size, filtered
from cubesep.sphere.healpix import analyse, npix_of, synthesize
from cubesep.sphere.windows import cut_or_padded

_BATCH_BYTES = 64 << 20
_LARGEST_BATCH = 16
_NEGLIGIBLE_BEAM = 1e-7


def batch_size(values_per_map: Iterable[int]) -> int:
    """How many realizations one task takes, given the size of each channel's maps: a power of two."""
    fitting = max(1, _BATCH_BYTES // (4 * sum(values_per_map)))
    return min(_LARGEST_BATCH, 1 << (fitting.bit_length() - 1))


def batches(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def from_blocks(
    make: Callable[..., np.ndarray],
    argument_of: Callable[..., Any],
    chunks: tuple[tuple[int, ...], ...],
    dtype: Any,
    name: str,
    *shared: Any,
) -> da.Array:
    """An array whose block (i, j, ...) is `make(argument_of(i, j, ...), *shared)`, where `shared` are delayed values.

    A task carries only its own argument.
    """
    calls = _BlockCalls(make, argument_of, tuple(map(len, chunks)), name)
    axes = tuple(range(len(chunks)))
    references = [item for value in shared for item in (TaskRef(value.key), None)]
    layer = blockwise(operator.call, name, axes, calls, axes, *references, numblocks={})
    meta = np.empty((0,) * len(chunks), dtype)
    return da.Array(_graph(name, layer, shared), name, chunks, meta=meta)


def _graph(name: str, layer: Any, inputs: Iterable[Any]) -> HighLevelGraph:
    """`HighLevelGraph.from_collections`, whose test of each delayed input costs more than making a task."""
    layers, needs = {}, {name: set[str]()}
    for one in inputs:
        layers.update(one.dask.layers)
        needs.update(one.dask.dependencies)
        needs[name].update(one.__dask_layers__())
    return HighLevelGraph(layers | {name: layer}, needs)


class _BlockCalls(BlockwiseDep):
    """The call that makes each block, worked out only when Dask asks for it."""

    produces_tasks = False

    def __init__(self, make: Any, argument_of: Any, numblocks: tuple[int, ...], name: str) -> None:
        self.make, self.argument_of, self.numblocks, self.name = make, argument_of, numblocks, name

    def __getitem__(self, index: tuple[int, ...]) -> Callable[..., np.ndarray]:
        return partial(self.make, self.argument_of(*index))

    def __dask_tokenize__(self) -> str:
        return self.name


def map_rows(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arrays: Any, **fixed: Any
) -> da.Array:
    """Map a function over blocks (..., rows, values), each whole in its last two axes, giving blocks (..., *shape).

    The first array sets the leading chunks. A delayed value among `arrays` goes whole to every call.
    """
    chunks = (*arrays[0].chunks[:-2], *((size,) for size in shape))
    # Dask fuses layers only if no axis is contracted, so the last two keep their names and change their sizes.
    axes, name = tuple(range(len(chunks))), f"{function.__name__.strip('_')}-{tokenize(function, shape, arrays, fixed)}"
    inputs = [_whole_rows(one, arrays[0].chunks[:-2]) if isinstance(one, da.Array) else one for one in arrays]
    arguments: list[Any] = []
    for one in inputs:
        if isinstance(one, da.Array):
            arguments += [one.name, axes[: one.ndim]]
        else:
            arguments += [TaskRef(one.key) if isinstance(one, Delayed) else one, None]
    layer = blockwise(
        partial(function, **fixed) if fixed else function,
        name,
        axes,
        *arguments,
        numblocks={one.name: one.numblocks for one in inputs if isinstance(one, da.Array)},
        new_axes={axis: chunks[axis][0] for axis in axes[arrays[0].ndim :]},
    )
    graph = _graph(name, layer, [one for one in inputs if isinstance(one, da.Array | Delayed)])
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(axes), dtype))


def _whole_rows(array: da.Array, leading: tuple[tuple[int, ...], ...]) -> da.Array:
    chunks = (*leading, *((size,) for size in array.shape[-2:]))
    return array if array.chunks == chunks else array.rechunk(chunks)


def task(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """One delayed call, named by its arguments, so that equal calls run once. Arguments may be lists of delayed values.

    `dask.delayed` would optimize the graph behind each list on its own, which unshares tasks and lets go of futures.
    """
    needed = []

    def linked(value: Any) -> Any:
        if isinstance(value, Delayed):
            needed.append(value)
            return TaskRef(value.key)
        return List(*map(linked, value)) if isinstance(value, list) and value else value

    name = f"{funcname(function).strip('_')}-{tokenize(function, arguments, options)}"
    call = Task(name, function, *map(linked, arguments), **{key: linked(value) for key, value in options.items()})
    return Delayed(name, _graph(name, {name: call}, needed))


def shared_value(value: Any) -> Any:
    """A value that is sent once to each worker, however many tasks take it."""
    return dask.delayed(value, pure=True, traverse=False)


def whole_block(array: da.Array) -> Any:
    """An array as one delayed value, still sharing its tasks with other users."""
    whole = array if array.npartitions == 1 else array.rechunk(-1)
    return Delayed((whole.name, *(0,) * whole.ndim), whole.dask, layer=whole.name)


def lazy_variables(result: Any, sizes: Mapping[Any, int], **layout: tuple[str, Any]) -> dict[str, xr.Variable]:
    """The arrays of a delayed mapping, given each one's dimensions (as "field ell") and type."""
    variables = {}
    for name, (dims, dtype) in layout.items():
        shape = tuple(sizes[dim] for dim in dims.split())
        variables[name] = xr.Variable(dims.split(), da.from_delayed(task(_entry, result, name, dtype), shape, dtype))
    return variables


def _entry(result: Mapping[str, Any], name: str, dtype: Any) -> np.ndarray:
    return np.asarray(result[name], dtype)


def lazy_mask(mask: Any, source: str) -> Any:
    """A user's mask (cell), or None, as a task's argument. One that is in memory is checked at once."""
    values = mask.data if isinstance(mask, xr.DataArray) else mask
    if isinstance(values, da.Array):
        return task(standard_mask, whole_block(values), source)
    return None if values is None else shared_value(standard_mask(values, source))


def as_lazy(maps: xr.DataArray) -> da.Array:
    """Maps as a Dask array with whole skies in each block."""
    if isinstance(maps.data, da.Array):
        return _whole_rows(maps.data, maps.data.chunks[:-2])
    return da.from_array(maps.values, chunks=(1,) * (maps.ndim - 2) + (-1, -1))


def held(maps: Sequence[np.ndarray]) -> da.Array:
    """Arrays that nothing else can change, stacked without a copy."""
    name, rest = f"held-{tokenize(maps)}", (0,) * maps[0].ndim
    blocks = {(name, index, *rest): one[None] for index, one in enumerate(maps)}
    chunks = ((1,) * len(maps), *((size,) for size in maps[0].shape))
    return da.Array(_graph(name, blocks, ()), name, chunks, dtype=maps[0].dtype)


def lazy_cube(cube: xr.Dataset) -> xr.Dataset:
    """So that maps in memory are named by their hash once, and not at each use."""
    return cube if cube["maps"].chunks else cube.assign(maps=cube["maps"].copy(data=as_lazy(cube["maps"])))


def harmonics(maps: xr.DataArray, lmax: int, fields: int, source: str, analysed_lmax: int = 0) -> da.Array:
    """Coefficients (..., field, lm) of the first `fields` of T, E, B. One `analysed_lmax` is one transform."""
    shape, data, top = (fields, alm_size(lmax)), maps.data, max(lmax, analysed_lmax)
    if isinstance(data, _Synthesized) and data.name == data.name_when_made:
        return map_rows(_through, shape, np.complex64, data.alm, transfer=cut_or_padded(data.transfer[:fields], lmax))
    options = {"lmax": top, "fields": fields, "source": source}
    alm = map_rows(_analyse_whole_sky, (fields, alm_size(top)), np.complex64, as_lazy(maps), **options)
    return alm if top == lmax else map_rows(_through, shape, np.complex64, alm, transfer=np.ones((fields, lmax + 1)))


def _analyse_whole_sky(maps: np.ndarray, *, lmax: int, fields: int, source: str) -> np.ndarray:
    alm = analyse(maps[..., :fields, :], lmax)
    if not np.isfinite(alm[..., :3]).all():
        raise InputError(
            f"{source} has a large unobserved area where the fitted sky had data: "
            "give maps that cover the solution's footprint, or fit a sky that has theirs"
        )
    return alm


def maps_of(alm: da.Array, nside: int) -> da.Array:
    return map_rows(synthesize, (alm.shape[-2], npix_of(nside)), np.float32, alm, nside=nside)


class _Synthesized(da.Array):
    """Maps that remember their harmonics. Whatever is derived from them is a plain array, which does not."""

    alm: da.Array
    transfer: np.ndarray
    name_when_made: str


def observed_maps(alm: da.Array, transfer: np.ndarray, nside: int) -> da.Array:
    """Maps of harmonics seen through `transfer`. `harmonics` goes straight back to those, with no transform."""
    lmax = int(np.flatnonzero(np.abs(transfer).max(axis=0) > _NEGLIGIBLE_BEAM)[-1])
    through = map_rows(_through, (len(transfer), alm_size(lmax)), np.complex64, alm, transfer=transfer[:, : lmax + 1])
    plain = maps_of(through, nside)
    maps = _Synthesized(plain.dask, plain.name, plain.chunks, meta=plain)
    maps.alm, maps.transfer, maps.name_when_made = alm, transfer, plain.name
    return maps


def _through(alm: np.ndarray, *, transfer: np.ndarray) -> np.ndarray:
    return filtered(alm[..., : len(transfer), :], transfer)

"""Going over an ensemble more than once without holding it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph, cull
from dask.blockwise import optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Alias, GraphNode

from cubesep.cube.lazy import batches, map_rows, task

_JOINED_BYTES, _LEAST_ROWS, _FEWEST_TALLIES = 32 << 20, 16, 32


def self_contained(array: da.Array) -> da.Array:
    """The same array, in which each block's task itself makes whatever no other block needs.

    Two passes over an ensemble then read it twice. Sharing the reads would hold every map until the second pass.
    """
    if array.npartitions == 1:
        return array
    layer = _SelfContained(array)
    return da.Array(HighLevelGraph({layer.name: layer}, {layer.name: set()}), layer.name, array.chunks, meta=array)


def summed_and_listed(function: Callable[..., tuple[Any, Any]], maps: da.Array, *shared: Any) -> Any:
    """One pass in which `function(sky, *shared)` gives a large array to sum over the ensemble, and a small one to keep.

    The delayed result is the sum, and the list of the small ones.
    """
    # The blocks are tallies and not arrays. As blocks they fuse with their reads, which would otherwise run far ahead.
    tallies = self_contained(map_rows(_tally, (1, 1), float, maps, *shared, of=function))
    # Dask follows a chain in order, whereas it takes a tree's branches at random and holds their sums.
    total, *rest = tallies.to_delayed(optimize_graph=False).ravel()
    for group in batches(rest, 4):
        total = task(_merged, [total, *group])
    return total


def ensemble_sum(values: da.Array) -> Any:
    """The delayed sum of large arrays (realization, row, value)."""
    # While a long task delays one link of the chain, the later tallies pile up. So quick blocks share a tally.
    # Its rows do not follow the blocks, so that the rounding is the same however the ensemble was stored.
    rows = min(_JOINED_BYTES // values[0].nbytes, max(_LEAST_ROWS, len(values) // _FEWEST_TALLIES))
    values = values.rechunk({0: 1 << (max(1, rows).bit_length() - 1)})
    return task(operator.getitem, summed_and_listed(_unlisted, values), 0)


def _unlisted(values: np.ndarray) -> tuple[np.ndarray, None]:
    return values, None


def _tally(skies: np.ndarray, *shared: Any, of: Callable[..., tuple[Any, Any]]) -> Any:
    return _merged((large, [small]) for large, small in (of(sky, *shared) for sky in skies))


def _merged(parts: Iterable[tuple[Any, list[Any]]]) -> tuple[Any, list[Any]]:
    total = 0
    listed: list[Any] = []
    for large, small in parts:
        total, listed = total + large, listed + small
    return total, listed


class _SelfContained(Layer):
    """Its tasks are worked out only when they are about to run."""

    def __init__(self, array: da.Array) -> None:
        super().__init__()
        self.array, self.name = array, f"whole-{array.name}"

    @cached_property
    def _tasks(self) -> dict[Any, Any]:
        outputs = [(self.array.name, *index) for index in np.ndindex(self.array.numblocks)]
        layers = optimize_blockwise(self.array.dask, keys=outputs).cull(set(outputs))
        graph = cull(convert_legacy_graph(dict(layers)), outputs)  # culling by layers can leave unneeded tasks
        users = Counter(dependency for node in graph.values() for dependency in node.dependencies)
        for output in outputs:
            private, inside = [graph.pop(output)], Counter[Any]()
            for node in private:
                inside.update(node.dependencies)
                private += [graph.pop(key) for key in node.dependencies if inside[key] == users[key] and key in graph]
            key = (self.name, *output[1:])
            graph[key] = GraphNode.fuse(*private, Alias(key, output), key=key)
        return graph

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> set[Any]:
        return {(self.name, *index) for index in np.ndindex(self.array.numblocks)}

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

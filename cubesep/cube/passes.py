"""Going over an ensemble more than once without holding it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph, cull
from dask.blockwise import optimize_blockwise
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.system import CPU_COUNT
from dask.task_spec import GraphNode, List, Task, TaskRef

from cubesep.cube.lazy import batches, map_rows, task

_BLOCKS_PER_LINK = 2

Terms = Sequence[tuple[np.ndarray, Any]]
Tally = tuple[np.ndarray, list[Any]]


def self_contained(array: da.Array) -> da.Array:
    """The same array, in which each block's task itself makes whatever no other block needs.

    Two passes over an ensemble then read it twice. Sharing the reads would hold every map until the second pass.
    """
    if array.npartitions == 1:
        return array
    layer = _SelfContained(array)
    return da.Array(_graph_of(layer), layer.name, array.chunks, meta=array)


def gathered(results: da.Array) -> da.Array:
    """An ensemble's small results as one block, from a pass of their own."""
    return self_contained(results).rechunk(-1)


def summed_and_listed(function: Callable[..., tuple[Any, Any]], maps: da.Array, *shared: Any) -> Any:
    """One pass in which `function(sky, *shared)` gives a large array to sum over the ensemble, and a small one to keep.

    The delayed result is the sum, and the list of the small ones. The terms are added one by one in their order, so
    the rounding is the same on any cluster, however the ensemble was stored.
    """
    # The blocks are lists and not arrays. As blocks they fuse with their reads.
    layer = _Summed(map_rows(_terms, (1, 1), float, maps, *shared, of=function), open_links=_threads() + 1)
    return Delayed(layer.name, _graph_of(layer))


def ensemble_sum(values: da.Array) -> Any:
    """The delayed sum of arrays (realization, row, value)."""
    return task(operator.getitem, summed_and_listed(_unlisted, values), 0)


def _threads() -> int:
    from dask.distributed import Client

    try:
        return max(sum(Client.current().nthreads().values()), 1)
    except ValueError:
        return int(CPU_COUNT)


def _graph_of(layer: _SelfContained) -> HighLevelGraph:
    return HighLevelGraph({layer.name: layer}, {layer.name: set()})


def _unlisted(values: np.ndarray) -> tuple[np.ndarray, None]:
    return values, None


def _terms(skies: np.ndarray, *shared: Any, of: Callable[..., tuple[Any, Any]]) -> Any:
    return [of(sky, *shared) for sky in skies]


def _added(earlier: Tally | None, blocks: Sequence[Terms], is_last: bool) -> Tally:
    """In double precision until the end."""
    larges, smalls = zip(*(term for block in blocks for term in block), strict=True)
    total, listed = earlier or (np.zeros_like(larges[0]), [])
    total = total.astype(np.promote_types(total.dtype, float))  # a copy, as Dask may need the earlier sum again
    for large in larges:
        total += large
    return total.astype(larges[0].dtype) if is_last else total, [*listed, *smalls]


def first(value: Any, *_: Any) -> Any:
    return value


class _SelfContained(Layer):
    """Its tasks are worked out only when they are about to run."""

    def __init__(self, array: da.Array) -> None:
        super().__init__()
        self.array, self.name = array, f"whole-{array.name}"

    def _blocks(self, name: str, awaited: Callable[[int], list[TaskRef]]) -> dict[Any, Any]:
        """Each block's task also waits for those that are `awaited` by its first index."""
        outputs = [(self.array.name, *index) for index in np.ndindex(self.array.numblocks)]
        layers = optimize_blockwise(self.array.dask, keys=outputs).cull(set(outputs))
        graph = cull(convert_legacy_graph(dict(layers)), outputs)  # culling by layers can leave unneeded tasks
        users = Counter(dependency for node in graph.values() for dependency in node.dependencies)
        for output in outputs:
            private, inside = [graph.pop(output)], Counter[Any]()
            for node in private:
                inside.update(node.dependencies)
                private += [graph.pop(key) for key in node.dependencies if inside[key] == users[key] and key in graph]
            key = (name, *output[1:])
            # The scheduler hands out a producer when a worker has room for it. Other tasks all go out at once.
            last = Task(key, first, TaskRef(output), *awaited(output[1]), _data_producer=True)
            graph[key] = GraphNode.fuse(*private, last, key=key)
        return graph

    @cached_property
    def _tasks(self) -> dict[Any, Any]:
        return self._blocks(self.name, lambda _: [])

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


class _Summed(_SelfContained):
    """A chain that adds up the blocks' terms. A block starts only when the chain is within `open_links` of it.

    Otherwise, while a long task or a slow worker delays one link, all the later terms would pile up.
    """

    def __init__(self, array: da.Array, open_links: int) -> None:
        super().__init__(array)
        self.name, self.open_links = f"sum-{array.name}-{open_links}", open_links

    @cached_property
    def _tasks(self) -> dict[Any, Any]:
        def awaited(block: int) -> list[TaskRef]:
            link = block // _BLOCKS_PER_LINK - self.open_links
            return [TaskRef((f"passed-{self.name}", link))] if link >= 0 else []

        graph, tally = self._blocks(f"whole-{self.name}", awaited), None
        links = batches(range(self.array.numblocks[0]), _BLOCKS_PER_LINK)
        for link, blocks in enumerate(links):
            is_last = link == len(links) - 1
            key, passed = self.name if is_last else (f"partial-{self.name}", link), (f"passed-{self.name}", link)
            terms = List(*(TaskRef((f"whole-{self.name}", block, 0, 0)) for block in blocks))
            graph[key], tally = Task(key, _added, tally, terms, is_last), TaskRef(key)
            if link + self.open_links < len(links):
                graph[passed] = Task(passed, first, None, tally)  # so that the sum itself does not travel
        return graph

    def get_output_keys(self) -> set[Any]:
        return {self.name}

"""Measuring the time and memory of a stage, on workers that may come and go."""

from __future__ import annotations

import os
import resource
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask.distributed import Client
from dask.utils import format_bytes

from cubesep.store.usage import StageUsage, Usage

_IN_A_TASK = ("thread-cpu", "thread-noncpu")
_RECENT_SAMPLES = 200  # several times as many as fall between two readings


class _Reading(NamedTuple):
    process: tuple[str, int]
    clock: float
    cpu_seconds: float
    task_seconds: float
    lifetime_peak: int
    samples: list[tuple[float, int]]  # of resident memory, which Dask takes twice a second


def lifetime_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _read_worker(dask_worker: Any) -> _Reading:
    monitor = dask_worker.monitor
    clock = monitor.update()["time"]
    samples = list(zip(monitor.quantities["time"], monitor.quantities["memory"], strict=False))[-_RECENT_SAMPLES:]
    totals = dask_worker.digests_total.items()  # by ("execute", span, task, activity, unit), among others
    in_tasks = sum(value for key, value in totals if key[0] == "execute" and key[-2] in _IN_A_TASK)
    process = socket.gethostname(), os.getpid()
    return _Reading(
        process, clock, time.process_time(), in_tasks / dask_worker.state.nthreads, lifetime_peak_bytes(), samples
    )


class Meter:
    """From its making until `usage`. A worker that is lost counts up to its last `read`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._started, self._client_cpu = time.monotonic(), time.process_time()
        self._first = self._readings()
        self._cpu_seconds: dict[tuple[str, int], float] = {}
        self._task_seconds: dict[tuple[str, int], float] = {}
        self._peaks = [0]

    def _readings(self) -> dict[tuple[str, int], _Reading]:
        return {reading.process: reading for reading in self._client.run(_read_worker, on_error="ignore").values()}

    def read(self) -> int:
        """Give the number of workers' processes."""
        readings = self._readings()
        for process, now in readings.items():
            first = self._first.get(process, _Reading(process, 0, 0, 0, 0, []))
            self._cpu_seconds[process] = now.cpu_seconds - first.cpu_seconds
            self._task_seconds[process] = now.task_seconds - first.task_seconds
            # The kernel's peak is exact, but is this stage's only if it rose.
            exact = now.lifetime_peak if now.lifetime_peak > first.lifetime_peak else 0
            self._peaks.append(max([exact, *(size for clock, size in now.samples if clock >= first.clock)]))
        return len(readings)

    def usage(self, stage: str, products: Sequence[str], blocks: int, written_bytes: int) -> StageUsage:
        self.read()
        return StageUsage(
            stage=stage,
            products=list(products),
            blocks=blocks,
            workers=len(self._cpu_seconds),
            wall_seconds=round(time.monotonic() - self._started, 3),
            task_seconds=round(sum(self._task_seconds.values()) / max(1, len(self._task_seconds)), 3),
            worker_cpu_seconds=round(sum(self._cpu_seconds.values()), 3),
            client_cpu_seconds=round(time.process_time() - self._client_cpu, 3),
            peak_worker_bytes=max(self._peaks),
            written_bytes=written_bytes,
        )


def stage_line(usage: StageUsage) -> str:
    return (
        f"{usage.stage}: wrote {usage.blocks} blocks ({format_bytes(usage.written_bytes)}) "
        f"in {usage.wall_seconds:.1f} s, "
        f"with {usage.worker_cpu_seconds:.1f} CPU s and up to {format_bytes(usage.peak_worker_bytes)} a worker"
    )


def usage_table(usage: Usage) -> str:
    def row(title: str, stages: Sequence[StageUsage]) -> tuple[str, ...]:
        return (
            title,
            f"{sum(one.wall_seconds for one in stages):.1f}",
            f"{sum(one.task_seconds for one in stages):.1f}",
            f"{sum(one.worker_cpu_seconds for one in stages):.1f}",
            f"{sum(one.client_cpu_seconds for one in stages):.1f}",
            format_bytes(max(one.peak_worker_bytes for one in stages)),
            format_bytes(sum(one.written_bytes for one in stages)),
            str(max(one.workers for one in stages)),
        )

    rows = [("stage", "wall s", "in tasks s", "worker CPU s", "client CPU s", "worker peak", "written", "workers")]
    table = [*rows, *(row(one.stage, [one]) for one in usage.stages), row("all", usage.stages)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading = (
        f"{f'{usage.run} {usage.scope}'.strip()}: started {usage.started:%Y-%m-%d %H:%M:%S} UTC, "
        f"took {usage.wall_seconds:.1f} s, client peak {format_bytes(usage.peak_client_bytes)}"
    )
    lines = ["  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for title, *cells in table]
    return "\n".join([heading, *lines])

"""The Dask cluster of a run: the user's, or one on this machine that listens on loopback only."""

from __future__ import annotations

import gc
import logging
import os
import signal
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import dask
from dask.distributed import Client, KilledWorker, LocalCluster, Security, Worker, WorkerPlugin
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed.comm import CommClosedError
from distributed.system import MEMORY_LIMIT

from cubesep.errors import ClusterError, CubesepError, InputError
from cubesep.pipeline.product import Product

_CONNECT_SECONDS = 10
_LARGE_TASK_BYTES = 3 << 30
_LOOPBACK = "127.0.0.1"


class ForgetFinishedCalls(WorkerPlugin):
    """A worker keeps each call, of some 25 kB, until all that follows from it has ended: a whole ensemble's worth.

    It has no use for them, as the scheduler sends a call anew when it must be run again.
    """

    def setup(self, worker: Worker) -> None:
        self._tasks = worker.state.tasks

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if finish == "memory":
            self._tasks[key].run_spec = None


def check_memory(product: Product, available: float, fix: str) -> None:
    if product.memory_bytes > available:
        raise ClusterError(
            f"{product.name} needs about {format_bytes(product.memory_bytes)} of memory for one task, but a worker has "
            f"{format_bytes(int(available))}: {fix}, or lower the Nside"
        )


@contextmanager
def cluster_for(hungriest: Product | None, scheduler: str | None, workers: int | None) -> Iterator[Client | None]:
    """A client with room for the `hungriest` product; none if there is nothing to compute and none was asked for.

    In order of choice: the given scheduler, the client that is already open, or a local cluster.
    """
    if scheduler and workers:
        raise InputError("--workers sizes a local cluster, so it cannot go with --scheduler: give one of them")
    if scheduler:
        with _connect(scheduler) as client:
            yield _checked(client, hungriest)
    elif hungriest is None:
        yield None
    elif not workers and (client := _open_client()):
        yield _checked(client, hungriest)
    else:
        with _local_cluster(hungriest, workers) as cluster, Client(cluster, set_as_default=False) as client:
            client.run(_ignore_interrupts)
            yield client
            client.run(gc.freeze, on_error="ignore")  # or each worker collects all its objects before it ends


@contextmanager
def losses_explained(client: Client) -> Iterator[None]:
    """Turn the loss of workers, or of the scheduler, into one line."""
    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            f"workers died each time they ran {error.task}, most likely for lack of memory: "
            "use fewer or larger workers, then run again to resume"
        ) from None
    except Exception as error:
        # A client that has lost its scheduler fails in many ways, depending on what it was doing.
        is_lost = isinstance(error, CancelledError | CommClosedError) or client.status != "running"
        if isinstance(error, CubesepError) or not is_lost:
            raise
        raise ClusterError("the scheduler was lost: start it again, then run again to resume") from None


def _ignore_interrupts() -> None:
    """Ctrl-C is for the command's own process, which then ends its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _open_client() -> Client | None:
    try:
        return Client.current()
    except ValueError:
        return None


def _connect(address: str) -> Client:
    security, is_tls = Security(), address.startswith("tls://")
    if (security.tls_ca_file and security.tls_client_cert) or not is_tls:
        with suppress(OSError, ValueError, RuntimeError, AssertionError):
            return Client(address, security=security, timeout=_CONNECT_SECONDS, set_as_default=False)
    if is_tls or security.require_encryption:
        raise ClusterError(
            f"no Dask scheduler accepts TLS from here at {address}: check the address (tls://HOST:PORT), and that "
            "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, __CLIENT__CERT and __CLIENT__KEY name the cluster's files"
        )
    raise ClusterError(
        f"no Dask scheduler answers at {address}: "
        "check the address (tcp://HOST:PORT, or tls://), or leave out --scheduler to run here"
    )


def _checked(client: Client, hungriest: Product | None) -> Client:
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    shares = [worker["memory_limit"] / worker["nthreads"] for worker in workers if worker["memory_limit"]]
    if hungriest and shares:
        check_memory(hungriest, min(shares), "give the workers more memory per thread")
    return client


@contextmanager
def _local_cluster(hungriest: Product, workers: int | None) -> Iterator[LocalCluster]:
    """One task per core; where memory allows fewer, their transforms use the spare cores.

    Small tasks get a process each. Large ones are threads of one process, so that their maps are never copied.
    """
    tasks = workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // hungriest.memory_bytes))
    check_memory(hungriest, MEMORY_LIMIT / tasks, "use fewer --workers" if tasks > 1 else "use a larger machine")
    workers = workers or (1 if hungriest.memory_bytes > _LARGE_TASK_BYTES else tasks)
    settings = {
        "distributed.nanny.pre-spawn-environ.DUCC0_NUM_THREADS": max(1, CPU_COUNT // workers),
        "distributed.admin.large-graph-warning-threshold": "1GB",  # file lists and windows, never maps
        "distributed.admin.low-level-log-length": 100,  # also the seconds of profile that a worker keeps, at 50 kB each
        # A task's working copies need about as much again as what a worker holds.
        "distributed.worker.memory.target": 0.35,
        "distributed.worker.memory.spill": 0.45,
    }
    # Dask passes settings to its workers through this process's environment, which is the user's.
    with (
        mock.patch.dict(os.environ),
        dask.config.set(settings),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=tasks // workers,
            memory_limit=MEMORY_LIMIT // workers,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",
            silence_logs=logging.CRITICAL,
            plugins=[ForgetFinishedCalls()],
        ) as cluster,
    ):
        yield cluster

"""The time and memory of `cubesep run`, as a process of its own (Linux)."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml
from dask.distributed import Client

from cubesep.store.store import Store
from deploy.stack import BUCKET, LOOPBACK, Stack
from tests.processes import free_stack_port

METHODS = ["commander", "nilc", "sevem", "smica"]


class Cost(NamedTuple):
    seconds: float
    client: int  # peaks of resident bytes
    worker: int
    together: int
    worker_own: int  # without the libraries' pages, which the kernel may take back in a long run


@contextlib.contextmanager
def scratch_stores():
    """A folder, and a bucket of a SeaweedFS that lasts as long. Its `weed` must be on PATH."""
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder, "stack"), free_stack_port()) as stack:
        os.environ.update(stack.s3_settings)
        stack.start_s3()
        # SeaweedFS takes seconds to make its volumes, at the first objects that need them.
        objects = Store(f"s3://{BUCKET}/first", must_exist=False).objects
        objects.put_all({str(number): bytes(1 << 20) for number in range(16)})
        yield Path(folder), f"s3://{BUCKET}"


def one_thread_client(**options):
    ports = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], f"{LOOPBACK}:0")
    return Client(n_workers=1, threads_per_worker=1, host=LOOPBACK, silence_logs=logging.CRITICAL, **ports, **options)


def write_recipe(path, recipe):
    path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return path


def peak_bytes(process):
    """The kernel's own high-water mark of resident memory."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measured(path, *options, quiet=True):
    started, line = time.perf_counter(), [sys.executable, "-m", "cubesep", "run", path, *map(str, options)]
    client = psutil.Popen(line, stderr=subprocess.DEVNULL if quiet else None)
    own = worker = together = worker_own = 0
    while client.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            children = client.children()
            own, worker = peak_bytes(client), max([worker, *map(peak_bytes, children)])
            sizes = [one.memory_info() for one in (client, *children)]
            together = max(together, sum(one.rss for one in sizes))
            worker_own = max([worker_own, *(one.rss - one.shared for one in sizes[1:])])
        time.sleep(0.25)
    assert client.returncode == 0
    return Cost(time.perf_counter() - started, own, worker, together, worker_own)

"""The time and memory of `cubesep run`, as a process of its own (Linux)."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml


class Cost(NamedTuple):
    seconds: float
    client: int  # peaks of resident bytes
    worker: int
    together: int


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
    own = worker = together = 0
    while client.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            children = client.children()
            own, worker = peak_bytes(client), max([worker, *map(peak_bytes, children)])
            together = max(together, sum(one.memory_info().rss for one in (client, *children)))
        time.sleep(0.1)
    assert client.returncode == 0
    return Cost(time.perf_counter() - started, own, worker, together)

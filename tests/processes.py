"""Starting, watching and ending processes, and comparing the stores that they leave."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import xarray as xr

import cubesep
from deploy.stack import busy_ports


def free_stack_port():
    return next(port for port in range(19000 + os.getpid() % 200 * 10, 22000, 10) if not busy_ports(port))


@contextlib.contextmanager
def started(*arguments, stderr=subprocess.DEVNULL, **options):
    """A command in a process group of its own, all of which is killed outright at the end."""
    line = [sys.executable, "-m", "cubesep", *map(str, arguments)]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    process = subprocess.Popen(line, start_new_session=True, stderr=stderr, preexec_fn=heed_ctrl_c, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, process=None, every=0.05):
    """Fails if the process ends first."""
    deadline = time.monotonic() + 200
    while not condition():
        assert process is None or process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(every)


def listening_addresses(pid):
    """Of a process and all that it started."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return [one.laddr.ip for member in family for one in member.net_connections() if one.status == "LISTEN"]


def assert_same_numbers(store, undisturbed, run=None):
    """Every product, to the last bit."""
    found, expected = cubesep.open_catalog(store, run=run), cubesep.open_catalog(undisturbed, run=run)
    assert list(found) == list(expected) != []
    for name in found:
        xr.testing.assert_identical(*(one[name].read().compute(scheduler="threads") for one in (found, expected)))

"""The share of the machine that one transform may use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ducc0

from cubesep.sphere.allocator import reuse_freed_memory

_SMALLEST_THREADED_LMAX = 200
_lock = threading.Lock()
_running = 0

reuse_freed_memory()  # every transform passes through this module


@contextmanager
def share_of_cores(lmax: int) -> Iterator[int]:
    """Split ducc0's pool between the transforms that run at once in this process.

    A lone transform gets the whole pool, whose size DUCC0_NUM_THREADS or OMP_NUM_THREADS limits.
    """
    global _running
    with _lock:
        _running += 1
        share = max(1, ducc0.misc.thread_pool_size() // _running)
    try:
        yield share if lmax >= _SMALLEST_THREADED_LMAX else 1
    finally:
        with _lock:
            _running -= 1

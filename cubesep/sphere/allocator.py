"""Letting a Dask worker reuse the memory that its transforms free."""

from __future__ import annotations

import ctypes
import os
import platform

_DASKS_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 32 << 20  # glibc allows no more


def reuse_freed_memory() -> None:
    """Dask has glibc hand each freed array back to the kernel, and page faults then take a third of a transform.

    Any other threshold is the user's own, and stays.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASKS_THRESHOLD and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_REUSED_BYTES)

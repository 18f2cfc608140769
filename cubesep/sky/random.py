"""Random streams that depend on what they are for, and on nothing else."""

from __future__ import annotations

import hashlib

import numpy as np


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """The generator for one component, channel, split and realization."""
    digest = hashlib.sha256(repr((int(seed), *map(str, labels))).encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(digest, "little")))

"""Refusing maps that have no value where they are analysed."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubesep.errors import InputError


def check_observed(values: Any) -> None:
    """`values` are the unmasked pixels of some maps, or anything that a NaN among those would reach."""
    if not np.isfinite(values).all():
        raise InputError("a map has missing pixels on the unmasked sky: fill them, or mask them")

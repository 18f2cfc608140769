"""Refusing channels whose covariance is singular."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, task, whole_block
from cubesep.cube.schema import split_maps
from cubesep.errors import InputError

_SAMPLED_PIXELS = 3072
_ROUNDING = 1e-14  # of float32 maps, in variance


def if_distinct(values: Iterable[Any], cubes: Mapping[str, xr.Dataset], fields: int, first: int = 0) -> list[Any]:
    """Delayed values, held back until no channel proves blank, or a copy or a combination of others.

    With `first` = 1, I is not checked.
    """
    samples = [task(_sampled, whole_block(as_lazy(split_maps(cube))), fields) for cube in cubes.values()]
    check = task(_check, samples, list(cubes), [cube.attrs["nside"] for cube in cubes.values()], first)
    return [task(_after, value, check) for value in values]


def _after(value: Any, _: None) -> Any:
    return value


def _sampled(maps: np.ndarray, fields: int) -> np.ndarray:
    return np.nan_to_num(maps[:fields, :: max(1, maps.shape[1] // _SAMPLED_PIXELS) | 1].astype(float))


def _check(samples: Sequence[np.ndarray], names: Sequence[str], nsides: Sequence[int], first: int) -> None:
    for label, rows in (("I", slice(0, 1)), ("Q and U", slice(1, 3)))[first:]:
        for nside in set(nsides):
            group = {n: s[rows].ravel() for n, s, own in zip(names, samples, nsides, strict=True) if own == nside}
            group = {name: values - values.mean() for name, values in group.items() if values.size}
            for name, values in group.items():
                if not values.any():
                    fix = "leave it out" if label == "I" else "set its polarized: false"
                    raise InputError(f"channel {name} is blank in {label}: {fix}")
            if len(group) > 1:
                unit = np.array([values / np.linalg.norm(values) for values in group.values()])
                directions, amplitudes, _ = np.linalg.svd(unit, full_matrices=False)
                if (null := directions[:, amplitudes**2 < _ROUNDING]).size:
                    alike = [name for name, part in zip(group, null, strict=True) if np.linalg.norm(part) > 0.01]
                    raise InputError(
                        f"the covariance of channels {', '.join(alike)} is singular in {label}: one is a copy or a "
                        "combination of the others, or they have no noise; leave one out"
                    )

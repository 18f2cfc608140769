"""A simulated ensemble that was not stored, drawn again from what its run noted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree, channels_of
from cubesep.errors import InputError
from cubesep.instrument.channel import Noise
from cubesep.sky.simulation import Simulation


def redrawn(
    kind: str,
    noted: Mapping[str, Any],
    numbers: Sequence[int],
    sky: Sequence[xr.Dataset],
    variances: Mapping[str, xr.Dataset],
) -> dict[str, xr.Dataset]:
    """Each channel's cube. The draw depends on all the channels, so `sky` must be the whole of that run's."""
    if noted["version"] != Simulation.version:
        raise InputError(f"the {kind} ensemble was drawn by another version of the simulator: run its recipe again")
    maps = {name: one["variance"] for name, one in variances.items()}
    noise = {name: Noise(*levels)._replace(variance=maps.get(name)) for name, levels in noted["noise"].items()}
    return channels_of(Simulation(**noted["options"]).monte_carlo(kind, as_tree(sky), numbers, noise=noise))

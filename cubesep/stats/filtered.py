"""What the analyses of inverse-variance filtered maps share."""

from __future__ import annotations

from abc import ABC
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import map_rows, whole_block
from cubesep.cube.passes import gathered
from cubesep.cube.resolution import filter_of
from cubesep.errors import InputError
from cubesep.sphere.windows import last_above
from cubesep.stats.base import Analysis
from cubesep.theory.spectra import Cosmology

_HIGHEST_DEFAULT_LMAX = 2048  # beyond, unresolved sources have more non-Gaussianity than the CMB
_FAINTEST_BEAM = 0.01
_NOISE_REALIZATIONS = 8


class FilteredAnalysis(Analysis, ABC):
    """`cosmology` gives the filters and the model. `lmax` is by default 2 Nside, or less where the beam ends."""

    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")
    # Measured with T, Q and U and a quarter of the sky masked: the grids and harmonics; the fills and the maps.
    bytes_per_mode: ClassVar[int]
    bytes_per_cell: ClassVar[int]

    lmax: int | None = Field(None, ge=4, le=4000)
    cosmology: Cosmology = Cosmology()

    def working_bytes(self, first: xr.Dataset) -> int:
        return self.bytes_per_mode * (self._band_limits(first)[0] + 1) ** 2 + self.bytes_per_cell * first.sizes["cell"]

    def _band_limits(self, cmb: xr.Dataset) -> tuple[int, int]:
        """The analysis's, and the map's."""
        reach = last_above(cmb["transfer"].values[0], _FAINTEST_BEAM)
        return self.lmax or min(reach, 2 * cmb.attrs["nside"], _HIGHEST_DEFAULT_LMAX), reach

    def transfer(self, cmb: xr.Dataset, stokes: int) -> np.ndarray:
        """The map's transfer function (3, ell) up to `lmax`; zero at the multipoles that are not to be used."""
        own, (lmax, reach) = cmb["transfer"].values, self._band_limits(cmb)
        if not 4 <= lmax <= reach:
            raise InputError(
                f"{self.analysis} needs multipoles to {max(lmax, 4)}, but the map and its beam end at {reach}"
            )
        transfer = np.zeros((3, lmax + 1))
        # What a high-pass filter has weakened is not to be trusted, so it is not restored.
        passed = np.logical_or.accumulate(filter_of(cmb)[:stokes, 2 : lmax + 1] > 0.9, axis=1)
        transfer[:stokes, 2:] = own[:stokes, 2 : lmax + 1] * passed
        if stokes > 1 and not transfer[1].any():
            raise InputError(f"{self.analysis}: the high-pass filter leaves no E modes up to ℓ = {lmax}; raise lmax")
        return transfer


def measured_powers(filler: Any, signal: da.Array, noise: da.Array, lmax: int) -> Any:
    """The delayed `powers` of the first few realizations, which are enough for a filter."""
    first = slice(_NOISE_REALIZATIONS)
    return whole_block(gathered(map_rows(_powers, (2, 3, lmax + 1), float, signal[first], noise[first], filler)))


def _powers(signal: np.ndarray, noise: np.ndarray, filler: Any) -> np.ndarray:
    return np.array([filler.powers(*pair) for pair in zip(signal, noise, strict=True)])

"""The lazy pseudo-spectra of a cube's maps, of its splits, and of ensembles."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, lazy_cube, map_rows
from cubesep.cube.schema import split_maps
from cubesep.cube.splits import half_difference, half_sum, pairs_of
from cubesep.stats.base import paired_noise
from cubesep.stats.spectra.pseudo import MaskedSky


class MaskedMaps:
    """Lazy maps in the Stokes parameters that are analysed, and their pseudo-spectra on a delayed `MaskedSky`."""

    def __init__(self, sky: Any, stokes: int, shape: tuple[int, int]) -> None:
        self.sky, self.stokes, self.shape = sky, stokes, shape

    def maps(self, cube: xr.Dataset) -> da.Array:
        return as_lazy(split_maps(cube).isel(stokes=slice(self.stokes)))

    def halves(self, cube: xr.Dataset, pair: str) -> tuple[da.Array, da.Array]:
        cube = lazy_cube(cube.isel(stokes=slice(self.stokes)))
        return as_lazy(half_sum(cube, pair)), as_lazy(half_difference(cube, pair))

    def spectra(self, maps: da.Array) -> da.Array:
        return map_rows(_pseudo_spectra, self.shape, float, maps, self.sky)

    def simulated(self, mc_cmb: xr.Dataset, mc_noise: xr.Dataset | None, source: str) -> da.Array:
        """Those of each CMB with its noise; less the half-difference's, if the noise has the data's pair."""
        signal = self.maps(mc_cmb)
        if mc_noise is None:
            return self.spectra(signal)
        mc_noise = paired_noise(mc_cmb, mc_noise)
        if source not in pairs_of(mc_noise):
            return self.spectra(signal + self.maps(mc_noise))
        sums, differences = self.halves(mc_noise, source)
        return self.spectra(signal + sums) - self.spectra(differences)


def _pseudo_spectra(maps: np.ndarray, sky: MaskedSky) -> np.ndarray:
    return sky.spectra(maps)

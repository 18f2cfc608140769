"""SMICA's weights in ℓ, and what they leave of each channel."""

from __future__ import annotations

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import harmonics, maps_of, task, whole_block
from cubesep.cube.schema import split_maps
from cubesep.separators.harmonic import HarmonicSolution
from cubesep.separators.resolution import Resolution, shared_lmax
from cubesep.separators.solution import Cubes, full_maps
from cubesep.sphere.alm import filtered_sum
from cubesep.sphere.windows import cut_or_padded, gaussian_transfer, ratio


class SMICASolution(HarmonicSolution):
    """Its weights are for calibrated maps. See docs/smica.md."""

    def summary(self) -> str:
        converged = self["converged"].to_series()
        failed = [f"{step} in {field}" for field, step in converged.index[~converged.astype(bool)]]
        return f"the fit of {', '.join(failed)} did not converge: raise `iterations`, or lower `rank`" * bool(failed)

    def product_kinds(self) -> dict[str, str]:
        return {f"foreground_{name}": "foreground" for name in self["channel"].values}

    def _foreground(self, name: str, cubes: Cubes) -> xr.Dataset:
        """The calibrated channel less the CMB, at the wider of its own and the output's beams."""
        cube, cmb, output = cubes[name], self.clean(full_maps(cubes), cubes, "sky"), Resolution.of(self.dataset)
        rows, lmax = min(cube.sizes["stokes"], len(cmb)), min(output.lmax, 3 * cube.attrs["nside"] - 1)
        own = cut_or_padded(cube["transfer"].values[:rows], output.lmax) * (np.arange(output.lmax + 1) <= lmax)
        transfer = np.minimum(own, gaussian_transfer(output.fwhm_arcmin, output.nside, output.lmax)[:rows])
        alm = harmonics(
            self.edited({name: split_maps(cube)})[name],
            lmax,
            rows,
            f"channel {name}",
            shared_lmax(cube, lmax, output.lmax),
        )
        gain = whole_block(da.asarray(self["gain"].sel(channel=name).data))
        windows = [task(_calibrated, ratio(transfer, own), gain, self.frozen("is_partial"))]
        windows.append(-ratio(transfer, output.unfiltered[:rows]))
        difference = task(filtered_sum, [whole_block(alm), whole_block(cmb[:rows])], windows, output.lmax)
        maps = maps_of(da.from_delayed(difference, (rows, cmb.shape[1]), np.complex64), output.nside)
        width = max(cube.attrs["fwhm_arcmin"], output.fwhm_arcmin)
        return self.cube(maps, {}, transfer, channel=name, freq_ghz=cube.attrs["freq_ghz"], fwhm_arcmin=width)


def _calibrated(window: np.ndarray, gain: float, is_partial: bool) -> np.ndarray:
    """A footprint's CMB lacks its monopole and dipole there, so the channel must too."""
    return window / gain * (np.arange(window.shape[1]) >= 2 * is_partial)

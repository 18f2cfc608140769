"""SMICA's weights in ℓ, and what they leave of each channel."""

from __future__ import annotations

from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, maps_of, shared_value, task
from cubesep.cube.schema import split_maps
from cubesep.separators.solution import Cubes, Solution, full_maps
from cubesep.sphere.alm import add_filtered, alm_size, filtered
from cubesep.sphere.windows import cut_or_padded, high_pass, ratio


class SMICASolution(Solution):
    """`weights` (field, input_field, channel, ell) for calibrated maps with their beams undone. See docs/smica.md."""

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        windows = task(channel_windows, self.frozen("weights"), self["transfer"].values, shared_value(deconvolution))
        return self.for_each_sky(weighted_sum, alms, windows)

    def summary(self) -> str:
        converged = self["converged"].to_series()
        failed = [f"{step} in {field}" for field, step in converged.index[~converged.astype(bool)]]
        return f"the fit of {', '.join(failed)} did not converge: raise `iterations`, or lower `rank`" * bool(failed)

    def product_kinds(self) -> dict[str, str]:
        return {f"foreground_{name}": "foreground" for name in self["channel"].values}

    def _foreground(self, name: str, cubes: Cubes) -> xr.Dataset:
        """The calibrated channel less the CMB, at its own resolution."""
        cube, cmb = cubes[name], self.clean(full_maps(cubes), cubes, "sky")
        rows = min(cube.sizes["stokes"], len(cmb))
        own = cube["transfer"].values[:rows]
        window = ratio(cut_or_padded(own, self.dataset.attrs["lmax"]), self["transfer"].values[:rows])
        window *= high_pass(self.dataset.attrs["high_pass"], window.shape[1] - 1)[:rows]
        seen = maps_of(map_rows(_through, (rows, cmb.shape[1]), np.complex64, cmb, window=window), cube.attrs["nside"])
        maps = as_lazy(split_maps(cube))[:rows] / self["gain"].sel(channel=name).data.astype(np.float32)
        return self.cube(
            maps - seen, {}, own, **{key: cube.attrs[key] for key in ("channel", "freq_ghz", "fwhm_arcmin")}
        )


def _through(alm: np.ndarray, *, window: np.ndarray) -> np.ndarray:
    return filtered(alm[: len(window)], window)


def channel_windows(weights: np.ndarray, transfer: np.ndarray, deconvolution: Sequence[np.ndarray]) -> np.ndarray:
    """The weights (field, input_field, channel, ell) of the maps as they come."""
    undone = np.zeros(weights.shape[1:])
    for channel, window in enumerate(deconvolution):
        undone[: len(window), channel] = cut_or_padded(window, transfer.shape[1] - 1)
    return weights * transfer[:, None, None] * undone


def weighted_sum(windows: np.ndarray, alms: Sequence[np.ndarray]) -> np.ndarray:
    """Eqs. 15 and 20."""
    total = np.zeros((max(map(len, alms)), alm_size(windows.shape[-1] - 1)), np.complex64)
    for field, source, channel in np.argwhere(windows[: len(total), : len(total)].any(axis=-1)).tolist():
        add_filtered(total[field], alms[channel][source], windows[field, source, channel])
    return total

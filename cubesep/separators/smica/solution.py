"""SMICA's weights in ℓ, and what they leave of each channel."""

from __future__ import annotations

from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, maps_of, shared_value, task
from cubesep.separators.solution import Solution, full_maps
from cubesep.sphere.alm import add_filtered, alm_size, filtered
from cubesep.sphere.windows import cut_or_padded, ratio


class SMICASolution(Solution):
    """`weights` (field, input_field, channel, ell) for calibrated maps with their beams undone. See docs/smica.md."""

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        windows = task(channel_windows, self.frozen("weights"), self["transfer"].values, shared_value(deconvolution))
        return self.for_each_sky(weighted_sum, alms, windows)

    def summary(self) -> str:
        converged = self["converged"].to_series()
        failed = [f"{step} in {field}" for field, step in converged.index[~converged.astype(bool)]]
        return f"the fit of {', '.join(failed)} did not converge: raise `iterations`, or lower `rank`" * bool(failed)

    def products(self, sky: xr.DataTree) -> dict[str, xr.Dataset]:
        """`foreground_<channel>`: the calibrated channel less the CMB, at its own resolution."""
        cubes = self.matching_cubes(sky)
        full, transfer = full_maps(cubes), self["transfer"].values
        cmb, products = self.clean(full, cubes, "sky"), {}
        for index, (name, cube) in enumerate(cubes.items()):
            rows = min(cube.sizes["stokes"], len(cmb))
            own = cube["transfer"].values[:rows]
            window = ratio(cut_or_padded(own, self.dataset.attrs["lmax"]), transfer[:rows])
            seen = map_rows(_through, (rows, cmb.shape[1]), np.complex64, cmb, window=window)
            maps = as_lazy(full[name])[:rows] / self["gain"].data[index].astype(np.float32)
            described = {key: cube.attrs[key] for key in ("channel", "freq_ghz", "fwhm_arcmin")}
            products[f"foreground_{name}"] = self.cube(
                maps - maps_of(seen, cube.attrs["nside"]), {}, own, kind="foreground", **described
            )
        return products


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

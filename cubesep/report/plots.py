"""Figures of products. Each call returns a matplotlib Figure, and leaves pyplot alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from cubesep.cube.schema import split_maps
from cubesep.sphere.healpix import ring_base

_IMAGE_ROWS = 400


def plot_weights(solution: Any) -> Figure:
    """The mean weight of each channel in each needlet band, for T, E and B (Fig. 24)."""
    weights = solution["mean_weight"].where(solution["used"]).compute()
    figure = Figure(figsize=(7, 0.8 + 2.2 * weights.sizes["field"]), layout="constrained")
    panels = figure.subplots(weights.sizes["field"], sharex=True, squeeze=False)[:, 0]
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, weights.sizes["channel"]))
    for panel, field in zip(panels, weights, strict=True):
        for colour, name, values in zip(colours, field["channel"].values, field.T.values, strict=True):
            panel.plot(field["band"], values, "o-", color=colour, markersize=4, label=name.replace("$", r"\$"))
        panel.axhline(0, color="grey", linewidth=0.5)
        panel.set_ylabel(f"mean weight, {field['field'].item()}")
    panels[-1].set_xticks(weights["band"], weights["ell_peak"].values)
    panels[-1].set_xlabel("peak multipole ℓ of the band")
    figure.legend(*panels[0].get_legend_handles_labels(), title="channel", loc="outside right upper")
    return figure


def plot_maps(cube: xr.Dataset, *, split: str = "full") -> Figure:
    """Mollweide views of one sky's Stokes maps, grey where the cube's mask leaves them out."""
    maps = split_maps(cube, split).values
    masks = cube["mask"].values if "mask" in cube else np.ones((2, maps.shape[-1]), bool)
    pixels, inside = mollweide(cube.attrs["nside"])
    figure = Figure(figsize=(4.5 * len(maps), 3.1), layout="constrained")
    panels = figure.subplots(1, len(maps), squeeze=False)[0]
    for panel, name, values, mask in zip(panels, "IQU", maps, [masks[0], masks[-1], masks[-1]], strict=False):
        limit = float(f"{3 * np.nanstd(values[mask]):.2g}")
        panel.imshow(np.where(inside, 0.4, np.nan), cmap="Greys", vmin=0, vmax=1)
        image = panel.imshow(
            np.where(inside & mask[pixels], values[pixels], np.nan), cmap="RdBu_r", vmin=-limit, vmax=limit
        )
        panel.set_axis_off()
        figure.colorbar(image, location="bottom", shrink=0.6, label=f"{name}, µK")
    return figure


def mollweide(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixel under each point of the image, and whether that point is on the sky. Longitude rises to the left."""
    y, x = (np.mgrid[:_IMAGE_ROWS, : 2 * _IMAGE_ROWS] + 0.5) / _IMAGE_ROWS
    auxiliary = np.arcsin(1 - 2 * y)
    longitude = np.pi * (1 - x) / np.cos(auxiliary)
    colatitude = np.arccos((2 * auxiliary + np.sin(2 * auxiliary)) / np.pi)
    return ring_base(nside).ang2pix(np.stack([colatitude, longitude % (2 * np.pi)], axis=-1)), np.abs(
        longitude
    ) <= np.pi

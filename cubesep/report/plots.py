"""Figures of products. Each call returns a matplotlib Figure, and leaves pyplot alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from cubesep.cube.schema import split_maps
from cubesep.errors import InputError
from cubesep.sphere.healpix import ring_base

_IMAGE_ROWS = 400


def plot_weights(solution: Any) -> Figure:
    """Each channel's weight in T, E and B: NILC's mean in each band (Fig. 24), or SMICA's at each ℓ (Fig. 27)."""
    dataset = getattr(solution, "dataset", solution)
    if by_band := "mean_weight" in dataset:
        weights = dataset["mean_weight"].where(dataset["used"]).compute()
    elif "input_field" in dataset.dims:
        weights = dataset["weights"].compute().sel(input_field=dataset["field"]).transpose("field", "ell", "channel")
        weights = weights.where(weights != 0).isel(ell=slice(2, None))
    else:
        raise InputError(f"plot_weights draws a solution of nilc or smica, not of {dataset.attrs.get('method')}")
    figure = Figure(figsize=(7, 0.8 + 2.2 * weights.sizes["field"]), layout="constrained")
    panels = figure.subplots(weights.sizes["field"], sharex=True, squeeze=False)[:, 0]
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, weights.sizes["channel"]))
    for panel, field in zip(panels, weights, strict=True):
        for colour, name, values in zip(colours, field["channel"].values, field.T.values, strict=True):
            style = {"color": colour, "marker": "o" * by_band, "markersize": 4, "label": name.replace("$", r"\$")}
            panel.plot(field[field.dims[0]], values, **style)
        panel.axhline(0, color="grey", linewidth=0.5)
        panel.set_ylabel(f"{'mean ' * by_band}weight, {field['field'].item()}")
    if by_band:
        panels[-1].set_xticks(weights["band"], weights["ell_peak"].values)
    panels[-1].set_xlabel("peak multipole ℓ of the band" if by_band else "multipole ℓ")
    figure.legend(*panels[0].get_legend_handles_labels(), title="channel", loc="outside right upper")
    return figure


def plot_level(level: xr.Dataset) -> Figure:
    """The CMB, the foregrounds, their spectral parameters and χ² of one of Commander's levels: in I, or in Q."""
    names = [name for name, variable in level.data_vars.items() if "units" in variable.attrs and name != "residual"]
    maps = {str(name): np.atleast_2d(values)[0] for name, values in level[[*names, "chi2"]].compute().items()}
    maps = {name: values for name, values in maps.items() if np.isfinite(values).any()}
    pixels, inside = mollweide(level.attrs["nside"])
    rows = -(-len(maps) // 3)
    figure = Figure(figsize=(12, 2.7 * rows), layout="constrained")
    for number, (name, values) in enumerate(maps.items(), 1):
        low, middle, high = np.percentile(values, [1, 50, 99])
        bright = high - middle > 5 * (middle - low)  # a disc of emission needs a logarithmic scale
        reach = min(high - middle, middle - low) * 1.2
        norm = (
            LogNorm(max(low, high / 1000), high, clip=True)
            if bright and high > 0
            else Normalize(middle - reach, middle + reach)
        )
        panel = figure.add_subplot(rows, 3, number)
        shown = np.where(inside, np.maximum(values, norm.vmin or 0)[pixels], np.nan)
        image = panel.imshow(shown, norm=norm, cmap="magma" if bright else "RdBu_r")
        panel.set_axis_off()
        label = ", ".join(filter(None, (name, level[name].attrs.get("units"))))
        figure.colorbar(image, location="bottom", shrink=0.7, label=label).minorticks_off()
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


def plot_lensing_b(result: xr.Dataset) -> Figure:
    """The band powers of `lensing_b` beside the model's (Fig. 19)."""
    bands = (1e6 * result[["cl", "cl_sigma", "cl_model"]]).compute()
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    panel = figure.subplots(subplot_kw={"xlabel": "multipole ℓ", "ylabel": "lensing $C_ℓ^{BB}$, 10⁻⁶ µK²"})
    edges = np.append(bands["ell_min"], bands["ell_max"][-1] + 1)
    panel.stairs(bands["cl_model"], edges, baseline=None, color="black", label="model")
    panel.errorbar(bands["ell"], bands["cl"], bands["cl_sigma"], fmt="o", label="template × observed B")
    panel.axhline(0, color="grey", linewidth=0.5)
    panel.legend()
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

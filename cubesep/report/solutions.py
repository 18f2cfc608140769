"""Figures of what the methods fitted."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from cubesep.errors import InputError
from cubesep.report.drawing import grid, guide, literal, with_legend

_WINDOWS = {"window": "band", "level_window": "level"}
_ELL = "multipole ℓ"


def weights_of(dataset: xr.Dataset) -> xr.DataArray | None:
    """A solution's lazy weights by field, channel, and band or ℓ; None if it has none of that form."""
    if "mean_weight" in dataset:
        return dataset["mean_weight"].where(dataset["used"])
    if "combination" in dataset:
        weights = dataset["combination"].rename(mask_field="field", cleaned="channel")
    elif "input_field" in dataset.dims:
        weights = dataset["weights"].sel(input_field=dataset["field"])
    else:
        return None
    return weights.where(weights != 0).isel(ell=slice(2, None))


def plot_weights(solution: Any) -> Figure:
    """Each channel's weight in each field: NILC's mean in each band (Fig. 24), or the others' at each ℓ (Fig. 27).

    SEVEM's are those of its cleaned channels.
    """
    dataset = getattr(solution, "dataset", solution)
    if (weights := weights_of(dataset)) is None:
        raise InputError(f"plot_weights finds no weights by channel in this solution of {dataset.attrs.get('method')}")
    weights = weights.compute().transpose("field", "channel", ...)
    figure, panels = grid(weights.sizes["field"], 1, (8, 2.2), sharex=True)
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, weights.sizes["channel"]))
    by_band = "band" in weights.dims
    for panel, field in zip(panels, weights, strict=True):
        for colour, channel in zip(colours, field, strict=True):
            name = literal(channel["channel"].item())
            panel.plot(field[field.dims[1]], channel, color=colour, marker="o" * by_band, markersize=4, label=name)
        guide(panel)
        panel.set_ylabel(f"{'mean ' * by_band}weight, {field['field'].item()}")
    if by_band:
        panels[-1].set_xticks(weights["band"], weights["ell_peak"].values)
    panels[-1].set_xlabel("peak multipole ℓ of the band" if by_band else _ELL)
    return with_legend(figure, "cleaned channel" if "combination" in dataset else "channel")


def windows_of(dataset: xr.Dataset) -> xr.DataArray | None:
    found = (dataset[name] for name, dim in _WINDOWS.items() if name in dataset and dataset[name].dims == (dim, "ell"))
    return next(found, None)


def plot_bands(solution: Any) -> Figure:
    """The windows in ℓ of NILC's needlet bands (Fig. 23), or of Commander's levels (Fig. 21)."""
    dataset = getattr(solution, "dataset", solution)
    if (windows := windows_of(dataset)) is None:
        raise InputError(f"plot_bands draws a solution of nilc or commander, not of {dataset.attrs.get('method')}")
    dim, windows = str(windows.dims[0]), windows.compute()
    figure, (panel,) = grid(1, 1, (8, 2.4))
    for window in windows:
        name = str(window[dim].item())
        panel.plot(windows["ell"], window, linestyle="--" if name.startswith("p") else "-", label=f"{dim} {name}")
    if dim == "band":
        panel.plot(windows["ell"], (windows**2).sum(dim), color="black", label="sum of squares")
    panel.set(xlabel=_ELL, ylabel="window", ylim=(-0.03, 1.08))
    return with_legend(figure)

"""Figures of what the methods fitted."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from cubesep.errors import InputError
from cubesep.report.drawing import categories, grid, guide, literal, with_legend

_WINDOWS = {"window": "band", "level_window": "level"}
_ELL = "multipole ℓ"


def weights_of(dataset: xr.Dataset) -> xr.DataArray | None:
    """A solution's lazy weights (field, channel), with one more dimension if they vary in ℓ; None if it has none."""
    if "mean_weight" in dataset:
        return dataset["mean_weight"].where(dataset.get("used", True))
    if "combination" in dataset:
        weights = dataset["combination"].rename(mask_field="field", cleaned="channel")
    elif "input_field" in dataset.dims:
        weights = dataset["weights"].sel(input_field=dataset["field"])
    elif "weights" in dataset and "cell" not in dataset["weights"].dims:
        weights = (
            dataset["weights"] if "field" in dataset["weights"].dims else dataset["weights"].expand_dims(field=["T"])
        )
    else:
        return None
    if "channel" not in weights.dims or weights.ndim > 3:
        return None
    return weights.where(weights != 0).isel(ell=slice(2, None), missing_dims="ignore")


def plot_weights(solution: Any) -> Figure:
    """Each channel's weight in each field: NILC's mean in each band (Fig. 24), or SMICA's at each ℓ (Fig. 27).

    SEVEM's are those of its cleaned channels.
    """
    dataset = getattr(solution, "dataset", solution)
    if (weights := weights_of(dataset)) is None:
        raise InputError(f"plot_weights finds no weights by channel in this solution of {dataset.attrs.get('method')}")
    weights = weights.compute().transpose("field", "channel", ...)
    figure, panels = grid(weights.sizes["field"], 1, (8, 2.2), sharex=True)
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, weights.sizes["channel"]))
    along = str(weights.dims[2]) if weights.ndim > 2 else None
    for panel, field in zip(panels, weights, strict=True):
        if along is None:
            panel.bar(range(field.size), field, color=colours)
        for colour, channel in zip(colours, field if along else (), strict=False):
            style = {"color": colour, "marker": "o" * (along == "band"), "markersize": 4}
            panel.plot(field[along], channel, label=literal(channel["channel"].item()), **style)
        guide(panel)
        panel.set_ylabel(f"{'mean ' * (weights.name == 'mean_weight')}weight, {field['field'].item()}")
    panels[-1].set_xlabel(_ELL if along == "ell" else along or "channel")
    if along is None:
        categories(panels[-1], weights["channel"].values.tolist())
    elif "ell_peak" in weights.coords:
        panels[-1].set_xticks(weights[along], weights["ell_peak"].values)
        panels[-1].set_xlabel("peak multipole ℓ of the band")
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

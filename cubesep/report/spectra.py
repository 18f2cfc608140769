"""Figures of power spectra, and of what is fitted to them."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cubesep.report.drawing import (
    as_line,
    as_points,
    categories,
    grid,
    guide,
    literal,
    logarithmic,
    shifts,
    styles,
    with_legend,
)
from cubesep.report.labels import PARAMETER_NAMES, Results, all_of, by_label, computed, holding
from cubesep.theory.spectra import Cosmology

_MODELLED = ("TT", "EE", "BB", "TE")
_ELL = "multipole ℓ"
_MODEL: dict[str, Any] = {"color": "black", "linewidth": 1, "label": "fiducial model"}


def _model(result: xr.Dataset, cosmology: Cosmology | None) -> xr.DataArray:
    """The band powers (spectrum, ell) that a cosmology predicts, through the result's own windows."""
    ell = result["multipole"].values
    dl = dict(
        zip(_MODELLED, (cosmology or Cosmology()).spectra(ell[-1]).lensed * ell * (ell + 1) / (2 * np.pi), strict=True)
    )
    true = xr.DataArray(
        [dl.get(name, 0 * ell) for name in result["true_spectrum"].values], dims=("true_spectrum", "multipole")
    )
    return xr.dot(result["windows"], true).compute()


def _label(panel: Axes, spectrum: str) -> None:
    panel.set_ylabel(f"{spectrum}: ℓ(ℓ + 1)Cℓ / 2π, µK²")


def plot_spectra(results: Results, *, cosmology: Cosmology | None = None) -> Figure:
    """Band powers with their errors, over their differences from a model in units of those errors (Fig. 14)."""
    models = {label: _model(one, cosmology) for label, one in by_label(results, "plot_spectra", "windows").items()}
    results = computed(results, "plot_spectra", "dl", "sigma")
    names, style, shift = all_of(results, "spectrum"), styles(results), shifts(list(results))
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure, panels = grid(2 * rows * columns, columns, (3.9, 1.9), height_ratios=[2.2, 1] * rows)
    for index, name in enumerate(names):
        upper, lower = (panels[index + columns * (index // columns + below)] for below in (0, 1))
        for count, (label, one) in enumerate(holding(results, spectrum=name).items()):
            model, ell = models[label].sel(spectrum=name), one["ell"] + shift[label] * (one["ell_max"] - one["ell_min"])
            if not count:
                upper.plot(one["ell"], model, **_MODEL)
            points = as_points(style[label], markersize=4 if ell.size < 30 else 2)
            upper.errorbar(ell, one["dl"], one["sigma"], elinewidth=0.8, **points)
            lower.plot(ell, (one["dl"] - model) / one["sigma"].where(one["sigma"] > 0), **points)
        _label(upper, name)
        upper.tick_params(labelbottom=False)
        guide(lower)
        lower.sharex(upper)
        lower.set(xlabel=_ELL, ylabel="less model, σ")
    for spare in [panel for panel in panels if not panel.has_data()]:
        spare.remove()
    return with_legend(figure)


def plot_half_spectra(results: Results, *, cosmology: Cosmology | None = None) -> Figure:
    """The spectra of the half-sums, which hold signal and noise, and of the half-differences (Figs. 13 and 34)."""
    model = _model(next(iter(by_label(results, "plot_half_spectra", "half_sum").values())), cosmology)
    results = computed(results, "plot_half_spectra", "half_sum", "half_difference")
    names, style = [name for name in all_of(results, "spectrum") if name[0] == name[1]], styles(results)
    figure, panels = grid(len(names), 3, (3.9, 3.2))
    for panel, name in zip(panels, names, strict=True):
        for label, one in holding(results, spectrum=name).items():
            halves = one.sel(pair=min(one["pair"].values, key=lambda pair: pair != "hm"))
            panel.plot(one["ell"], halves["half_sum"], **as_line(style[label], linewidth=2))
            panel.plot(one["ell"], halves["half_difference"], color=style[label]["color"], linestyle="--", linewidth=1)
        if name in model.indexes["spectrum"]:
            panel.plot(model["ell"], model.sel(spectrum=name), **_MODEL)
        logarithmic(panel, 6)
        _label(panel, name)
        panel.set_xlabel(_ELL)
    panels[-1].plot([], color="grey", linewidth=2, label="half-sum")
    panels[-1].plot([], color="grey", linestyle="--", linewidth=1, label="half-difference")
    return with_legend(figure)


def plot_residuals(results: Results) -> Figure:
    """The TT and EE spectra of what each method leaves of each known component (Figs. 35 and 36)."""
    results = computed(results, "plot_residuals", "residual")
    components, names = (
        all_of(results, "component"),
        [one for one in all_of(results, "spectrum") if one in ("TT", "EE")],
    )
    palette = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    colours = {one: palette[n % 20] for n, one in enumerate(components)} | {"cmb": "black"}
    figure, panels = grid(len(results) * len(names), 2, (5, 2.7), sharex=True)
    for panel, (label, name) in zip(panels, ((label, name) for label in results for name in names), strict=True):
        for one in holding({label: results[label]}, spectrum=name).values():
            for residual in one["residual"]:
                component = residual["component"].item()
                line = "--" if component == "noise" else "-"
                panel.plot(one["ell"], residual, line, color=colours[component], label=literal(component))
            logarithmic(panel, 9)
        _label(panel, name)
        panel.set_title(literal(label), fontsize=10)
    for panel in panels[-2:]:
        panel.set_xlabel(_ELL)
        panel.tick_params(labelbottom=True)
    return with_legend(figure)


def plot_parameters(results: Results, *, cosmology: Cosmology | None = None) -> Figure:
    """Each parameter's mean and σ, by method and fit, beside a model's value (Fig. 15)."""
    results = computed(results, "plot_parameters", "mean", "sigma")
    model = (cosmology or Cosmology()).model_dump()
    model |= {"logA": np.log(1e10 * model["As"]), "clamp": 1e9 * model["As"] * np.exp(-2 * model["tau"])}
    names, fits = [one for one in all_of(results, "parameter") if one != "residual"], all_of(results, "fit")
    figure, panels = grid(len(names), 4, (2.95, 2.5))
    style, shift = styles(results), shifts(list(results), 0.6)
    for panel, name in zip(panels, names, strict=True):
        for label, one in holding(results, parameter=name).items():
            places = [fits.index(fit) + shift[label] for fit in one["fit"].values]
            panel.errorbar(places, one["mean"], one["sigma"], **as_points(style[label]))
        if name in model:
            panel.axhline(model[name], **_MODEL)
        categories(panel, [fit.replace("_", "\n") for fit in fits])
        panel.tick_params("x", labelsize=9)
        panel.set(ylabel=PARAMETER_NAMES.get(name, name), xlabel="spectrum and ℓmax")
    return with_legend(figure)


def plot_lensing_b(results: Results) -> Figure:
    """The band powers of `lensing_b` beside the model's (Fig. 19)."""
    results = computed(results, "plot_lensing_b", "cl", "cl_sigma", "cl_model")
    figure, (panel,) = grid(1, 1, (7, 3.4))
    style, shift = styles(results), shifts(list(results))
    for label, bands in results.items():
        edges = np.append(bands["ell_min"], bands["ell_max"][-1] + 1)
        panel.stairs(1e6 * bands["cl_model"], edges, baseline=None, **_MODEL)
        ell, points = bands["ell"] + shift[label] * np.diff(edges), as_points(style[label])
        panel.errorbar(ell, 1e6 * bands["cl"], 1e6 * bands["cl_sigma"], **points)
    guide(panel)
    panel.set(xlabel=_ELL, ylabel="lensing BB: Cℓ, 10⁻⁶ µK²")
    return with_legend(figure)

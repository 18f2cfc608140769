"""Figures of a sky's statistics against its ensembles."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cubesep.errors import unknown_name
from cubesep.report.drawing import as_line, as_points, categories, grid, guide, literal, shifts, styles, with_legend
from cubesep.report.labels import Results, all_of, computed, holding, joined

_POWERS = {2: "²", 3: "³", 4: "⁴"}


def _histograms(panel: Axes, ensembles: Mapping[str, tuple[np.ndarray, str]], field: str, statistic: str) -> None:
    """Each ensemble in its colour, in the same bins."""
    pooled = np.concatenate([values for values, _ in ensembles.values()])
    edges = np.histogram_bin_edges(
        pooled[np.isfinite(pooled)], int(np.clip((pooled.size / len(ensembles)) ** 0.5, 6, 30))
    )
    for values, colour in ensembles.values():
        counts = np.histogram(values, edges)[0]
        panel.stairs(counts, edges, color=colour, fill=True, alpha=0.3 / len(ensembles) ** 0.5)
        panel.stairs(counts, edges, color=colour, linewidth=0.6)
    name = {"kurtosis": "excess kurtosis"}.get(statistic, statistic)
    panel.set_xlabel(f"{name} of {field}" + ", µK²" * ((field, statistic) == ("T", "variance")))
    panel.set_ylabel("realizations" if statistic == "variance" else "")
    panel.locator_params(axis="x", nbins=4)
    panel.locator_params(axis="y", nbins=4, integer=True)


def _in_field(results: dict[str, xr.Dataset], field: str) -> dict[str, xr.Dataset]:
    if not (found := holding(results, mask_field=field)):
        raise unknown_name("field", field, all_of(results, "mask_field"))
    return found


def plot_one_point(results: Results, *, field: str = "T") -> Figure:
    """The ensembles' variance, skewness and kurtosis of "T" or "P", with a line at the data's (Fig. 17)."""
    results = _in_field(computed(results, "plot_one_point", "value", "ensemble"), field)
    cells = list(itertools.product(sorted(all_of(results, "nside"), reverse=True), all_of(results, "statistic")))
    (figure, panels), style = grid(len(cells), 3, (3.9, 2.1)), styles(results)
    for panel, (nside, statistic) in zip(panels, cells, strict=True):
        found = holding(results, nside=nside, statistic=statistic)
        _histograms(
            panel, {k: (one["ensemble"].values, style[k]["color"]) for k, one in found.items()}, field, statistic
        )
        for label, one in found.items():
            panel.axvline(one["value"].item(), **as_line(style[label], linewidth=2))
        panel.set_title(f"Nside {nside}", fontsize=10)
    return with_legend(figure, "lines: the map; histograms: its ensemble")


def plot_one_point_components(results: Results, *, field: str = "T") -> Figure:
    """The same at the highest Nside, of the cleaned CMB and noise with each known foreground in turn (Fig. 16)."""
    results = _in_field(computed(results, "plot_one_point_components", "component_value", "ensemble"), field)
    cells = list(itertools.product(results, all_of(results, "statistic")))
    figure, panels = grid(len(cells), 3, (3.9, 2.1))
    palette = itertools.cycle(colormaps["tab10"](range(10)))
    lines = {name: {"color": colour} for name, colour in zip(all_of(results, "component"), palette, strict=False)}
    lines |= {"none": {"color": "black", "linestyle": ":"}, "all": {"color": "black", "linestyle": "--"}}
    for panel, (label, statistic) in zip(panels, cells, strict=True):
        one = results[label].isel(nside=0).sel(statistic=statistic)
        _histograms(panel, {label: (one["ensemble"].values, "grey")}, field, statistic)
        for name, value in zip(one["component"].values, one["component_value"].values, strict=True):
            panel.axvline(value, label=literal(name), **lines[name])
        panel.set_title(literal(joined([label, f"Nside {one['nside'].item()}"])), fontsize=10)
    return with_legend(figure, "foregrounds added to the CMB and the noise")


def plot_n_point(results: Results) -> Figure:
    """Each function less its ensemble's mean, over the first ensemble's 68% and 95% bands (Figs. 18, 32 and 33)."""
    results = computed(results, "plot_n_point", "difference", "band")
    functions, style = all_of(results, "function"), styles(results)
    figure, panels = grid(len(functions), 4 if len(functions) > 4 else 2, (2.95, 2) if len(functions) > 4 else (5, 2.7))
    for panel, function in zip(panels, functions, strict=True):
        found, (shape, _, fields) = holding(results, function=function), function.rpartition("_")
        label, first = next(iter(found.items()))
        for (low, high), shade, share in (((0, 3), "0.88", "95%"), ((1, 2), "0.72", "68%")):
            text = literal(f"{share} of {(label and label + '’s') or 'the'} ensemble")
            panel.fill_between(first["theta"], first["band"][low], first["band"][high], color=shade, lw=0, label=text)
        for label, one in found.items():
            panel.plot(one["theta"], one["difference"], **as_line(style[label], linewidth=1.2))
        panel.set_title(f"{shape.replace('_', '-')} {fields}", fontsize=10, loc="right", y=1)
        panel.set(xlabel="θ, degrees", ylabel=f"less mean, µK{_POWERS[len(fields)]}", xticks=range(0, 181, 60))
        panel.ticklabel_format(axis="y", scilimits=(-2, 4))
        panel.locator_params(axis="y", nbins=4)
    return with_legend(figure)


def _by_category(results: dict[str, xr.Dataset], across: str, along: str, value: str, ylabel: str) -> Figure:
    """A panel for each label `across`, with each result's `value` ± `sigma` at the labels `along`."""
    titles, names = all_of(results, across), all_of(results, along)
    (figure, panels), style, shift = grid(len(titles), 3, (3.9, 3)), styles(results), shifts(list(results))
    for panel, title in zip(panels, titles, strict=True):
        for label, one in holding(results, **{across: title}).items():
            places = [names.index(name) + shift[label] for name in one[along].values]
            panel.errorbar(places, one[value], one["sigma"], **as_points(style[label]))
        guide(panel)
        categories(panel, names)
        panel.set_title(title.replace("_high_pass", ", high-passed"), fontsize=10)
        panel.set(ylabel=ylabel, xlabel=along if along == "template" else "")
    return with_legend(figure)


def plot_templates(results: Results) -> Figure:
    """The correlation with each foreground template, and the ensemble's scatter (Table 2)."""
    return _by_category(computed(results, "plot_templates", "r", "sigma"), "signal", "template", "r", "correlation r")


def plot_fnl(results: Results) -> Figure:
    """f_NL of each shape from each set of fields, and the ensemble's scatter (Table 5)."""
    return _by_category(computed(results, "plot_fnl", "fnl", "sigma"), "shape", "fields", "fnl", "f_NL")


def _ratios(results: dict[str, xr.Dataset], value: str, sigma: str, ylabel: str) -> Figure:
    """A panel for each field, with a ratio in bins of ℓ that should be 1."""
    fields, style, shift = all_of(results, "field"), styles(results), shifts(list(results), 0.3)
    figure, panels = grid(len(fields), 3, (3.9, 2.8))
    for panel, field in zip(panels, fields, strict=True):
        for label, one in holding(results, field=field).items():
            ell = one["ell_min"] + (0.5 + shift[label]) * (one["ell_max"] - one["ell_min"])
            panel.errorbar(ell, one[value], one[sigma], **as_points(style[label]))
        guide(panel, 1)
        panel.set(xlabel="multipole ℓ", ylabel=ylabel.format(field), xlim=(0, None))
        panel.ticklabel_format(useOffset=False)
    return with_legend(figure)


def plot_mismatch(results: Results) -> Figure:
    """The amplitude of the data's noise over that of the ensemble's, in each field and bin."""
    names = ("noise_factor_by_ell", "noise_sigma_by_ell")
    return _ratios(computed(results, "plot_mismatch", *names), *names, "{} noise, data / ensemble")


def plot_bias(results: Results) -> Figure:
    """The response to the CMB of a method that is fitted again to each realization, in each field and bin."""
    return _ratios(computed(results, "plot_bias", "response", "sigma"), "response", "sigma", "response in {}")

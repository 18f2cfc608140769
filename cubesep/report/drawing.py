"""What the figures with curves share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, NullFormatter

from cubesep.report.labels import number

# The paper's hues, in shades that colour-blind readers can tell apart.
_METHOD_COLOURS = {"commander": "#c8102e", "nilc": "#e69f00", "sevem": "#009e73", "smica": "#0072b2"}
_OTHER_COLOURS = ("#7b3294", "#56b4e9", "#8c510a", "#cc79a7", "#555555", "#999933")
_MARKERS = "osD^v<>p"
_LONGEST_TEXT = 60


def literal(text: Any) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    text = str(text)
    return (text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…").replace("$", r"\$")


def styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each label's colour, marker and legend entry. The four methods always have the same colours."""
    labels = list(labels)
    others = [label for label in labels if label not in _METHOD_COLOURS]
    colours = {label: _OTHER_COLOURS[n % len(_OTHER_COLOURS)] for n, label in enumerate(others)} | _METHOD_COLOURS
    return {
        label: {
            "color": colours[label],
            "marker": _MARKERS[n % len(_MARKERS)],
            "markersize": 4,
            "label": literal(label or "data"),
        }
        for n, label in enumerate(labels)
    }


def as_points(style: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {**style, "linestyle": "none", **changes}


def as_line(style: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return {"color": style["color"], "label": style["label"], **changes}


def shifts(labels: Sequence[str], width: float = 0.5) -> dict[str, float]:
    """Offsets that set the labels' points side by side."""
    return {label: width * ((n + 0.5) / len(labels) - 0.5) for n, label in enumerate(labels)}


def grid(count: int, columns: int, size: tuple[float, float] = (3.7, 2.7), **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels of `size` inches each, row by row."""
    columns = min(count, columns)
    rows = -(-count // columns)
    layout = ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.07)
    figure = Figure(figsize=(max(6.5, size[0] * columns), 0.6 + size[1] * rows), layout=layout)
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def with_legend(figure: Figure, title: str | None = None) -> Figure:
    """One legend above the panels, with each entry once."""
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        artists: list[Any] = [*panel.containers, *panel.lines, *panel.patches, *panel.collections]
        for artist in artists:
            # matplotlib's own rule would also drop a channel whose name starts with an underscore.
            if (text := str(artist.get_label() or "")) and not text.startswith(("_child", "_container", "_nolegend_")):
                entries.setdefault(text, artist)
    inches_per_entry = 0.7 + 0.085 * max(map(len, entries), default=0)
    rows = -(-len(entries) // max(1, int(figure.get_figwidth() / inches_per_entry)))
    if entries:
        columns = -(-len(entries) // rows)
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns, title=title, frameon=False)
        figure.set_figheight(figure.get_figheight() + 0.22 * (rows - 1 + bool(title)))
    return figure


def guide(panel: Axes, level: float = 0) -> None:
    panel.axhline(level, color="grey", linewidth=0.6, zorder=1)


def logarithmic(panel: Axes, decades: float) -> None:
    """A logarithmic y axis that reaches no more than `decades` below the highest curve."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in panel.lines])
    if (values := values[values > 0]).size:
        panel.set_yscale("log", nonpositive="mask")
        low = min(max(values.min(), values.max() / 10**decades), values.max() / 10)
        panel.set_ylim(low / 1.5, values.max() * 1.5)
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        panel.yaxis.set_minor_formatter(NullFormatter())


def categories(panel: Axes, names: Sequence[Any]) -> None:
    """An x axis with one place for each name."""
    texts = [literal(name) for name in names]
    crowded = len(texts) * max(len(line) for text in texts for line in text.split("\n")) > 36
    panel.set_xticks(range(len(texts)), texts, rotation=35 * crowded, ha="right" if crowded else "center")
    panel.set_xlim(-0.5, len(texts) - 0.5)

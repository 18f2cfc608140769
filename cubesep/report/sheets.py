"""Pictures of the sky on one figure, with their colour scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps, patches
from matplotlib.colors import AsinhNorm, LogNorm, Normalize
from matplotlib.figure import Figure

from cubesep.report.drawing import literal
from cubesep.report.labels import number, rounded

_TITLE, _BAR, _GAP = 0.32, 0.68, 0.08  # heights in inches
_NARROWEST, _WIDTHS = 3.9, {1: 7.0, 2: 4.8}  # of a panel, by the number of columns
_SIGMAS, _PERCENTILES = 3, (0.5, 16, 50, 84, 99.5)


class Panel(NamedTuple):
    title: str
    image: np.ndarray  # NaN where it is left out
    quantity: str  # the colour bar's label


class Scale(NamedTuple):
    norm: Normalize
    colours: str
    ticks: Sequence[float]


FRACTION = Scale(Normalize(0, 1), "bone", (0, 0.5, 1))


def _seen(images: Sequence[np.ndarray]) -> np.ndarray:
    """Enough of the values in some pictures to set their scale."""
    values = []
    for image in images:
        y, x = np.ogrid[-1 : 1 : image.shape[0] * 1j, -1 : 1 : image.shape[1] * 1j]
        values.append(image[(x**2 + y**2 < 1) & np.isfinite(image)][::7])
    return joined.astype(float) if (joined := np.concatenate(values)).size else np.zeros(1)


def _linear(middle: float, reach: float) -> Scale:
    reach = rounded(reach or abs(middle) / 10 or 1)
    middle = 0 if abs(middle) < reach / 2 else round(middle, 1 - int(np.floor(np.log10(reach))))
    return Scale(Normalize(middle - reach, middle + reach), "RdBu_r", (middle - reach, middle, middle + reach))


def _has_bright_parts(values: np.ndarray, contrast: float) -> bool:
    lowest, low, middle, high, highest = np.percentile(values, _PERCENTILES)
    return max(highest - middle, middle - lowest) > contrast * min(high - middle, middle - low) > 0


def fluctuation_scale(images: Sequence[np.ndarray]) -> Scale:
    """±3σ of the typical picture, so that one with large residuals does not wash out the others."""
    seen = [_seen([image]) for image in images if np.isfinite(image).any()] or [np.zeros(1)]
    if all(_has_bright_parts(one, 25) for one in seen):
        return emission_scale(images)
    # Residuals in the plane can make the standard deviation many times that of the rest of the sky.
    sigmas = [min(one.std(), np.ptp(np.percentile(one, [16, 84])) or np.inf) for one in seen]
    return _linear(np.median([one.mean() for one in seen]), _SIGMAS * np.median(sigmas))


def emission_scale(images: Sequence[np.ndarray]) -> Scale:
    """Linear; or where a bright disc of emission would hide the rest, logarithmic far from zero."""
    values = _seen(images)
    lowest, low, middle, _, highest = np.percentile(values, _PERCENTILES)
    extreme = max(highest - middle, middle - lowest)
    if not _has_bright_parts(values, 8):
        return _linear(middle, extreme or np.abs(values - middle).max())
    if 0 < 3 * lowest < highest:
        ends = rounded(max(lowest, min(low, highest / 1000))), rounded(highest)
        return Scale(LogNorm(*ends, clip=True), "magma", (ends[0], rounded(np.sqrt(ends[0] * ends[1])), ends[1]))
    if abs(middle) > extreme:
        return _linear(middle, extreme)
    reach = rounded(max(highest, -lowest))
    width = max(np.median(np.abs(values)), reach / 1000)
    half = rounded(width * np.sinh(np.arcsinh(reach / width) / 2), 1)
    return Scale(AsinhNorm(width, -reach, reach), "RdBu_r", (-reach, -half, 0, half, reach))


def sheet(panels: Sequence[Panel | None], scales: Sequence[Scale], columns: int) -> Figure:
    """Panels row by row. With a scale for each column, its bar is under the column; or else each panel has its own.

    The places are computed, as matplotlib's layout engines would take longer than the drawing.
    """
    rows, shared = -(-len(panels) // columns), len(scales) < len(panels)
    is_whole_sky = len(set(next(filter(None, panels)).image.shape)) > 1
    width = _WIDTHS.get(columns, _NARROWEST) if is_whole_sky else _NARROWEST
    side = (width - 0.2, (width - 0.2) / 2) if is_whole_sky else (width - 0.6,) * 2
    step = _TITLE + side[1] + (_GAP if shared else _BAR)
    figure = Figure(figsize=(width * columns, rows * step + (_BAR - _GAP) * shared))

    def box(column: int, top: float, across: float, down: float) -> tuple[float, float, float, float]:
        wide, tall = figure.get_size_inches()
        return ((column + 0.5) * width - across / 2) / wide, 1 - (top + down) / tall, across / wide, down / tall

    bars = {}
    for index, panel in enumerate(panels):
        if panel is None:
            continue
        (row, column), which = divmod(index, columns), index % len(scales)
        axes, scale = figure.add_axes(box(column, row * step + _TITLE, *side)), scales[which]
        colours = colormaps[scale.colours].with_extremes(bad="0.62")
        image = axes.imshow(panel.image, cmap=colours, norm=scale.norm, extent=(-1, 1, -1, 1), aspect="auto")
        outline = patches.Ellipse((0, 0), 2, 2) if is_whole_sky else patches.Rectangle((-1, -1), 2, 2)
        outline.set(fill=False, linewidth=0.5, clip_on=False)
        image.set_clip_path(axes.add_patch(outline))
        axes.set_axis_off()
        axes.set_title(literal(panel.title), fontsize=10, y=1, pad=4)
        bars[which] = column, ((rows - 1 if shared else row) * step + _TITLE + side[1] + 0.09), image, panel.quantity
    for which, (column, top, image, quantity) in bars.items():
        bar = figure.colorbar(image, figure.add_axes(box(column, top, 0.65 * width, 0.1)), orientation="horizontal")
        bar.minorticks_off()
        bar.set_ticks(scales[which].ticks, labels=[number(tick) for tick in scales[which].ticks], fontsize=9)
        bar.set_label(literal(quantity), fontsize=9, labelpad=1)
    return figure


def columns_for(count: int) -> int:
    return 2 if count == 4 else min(count, 3)


def gallery(panels: Sequence[Panel]) -> Figure:
    """Unlike maps, each on its own scale."""
    return sheet(panels, [emission_scale([panel.image]) for panel in panels], columns_for(len(panels)))


def comparison(rows: Sequence[dict[str, Panel]], scale: Scale | None = None) -> Figure:
    """Like maps, with a column and a scale for each field. Those of one field alone fill the rows."""
    fields = list(dict.fromkeys(field for row in rows for field in row))
    scales = [scale or fluctuation_scale([row[field].image for row in rows if field in row]) for field in fields]
    columns = len(fields) if len(fields) > 1 else columns_for(len(rows))
    return sheet([row.get(field) for row in rows for field in fields], scales * (columns // len(fields)), columns)

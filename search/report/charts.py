"""Figures as plain data. The page draws them with Plotly (`web/charts.js`), and Matplotlib draws them for a paper."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cdcls.plotting import BLUE, GREEN, GREY, ORANGE, RED, figure_style
from search.record import Trial

# Figures as plain data. The page draws them with Plotly (`web/charts.js`), and `drawing.py` draws them for a paper.

SCORE = "selection accuracy (%)"
BLACK = "#1c2128"

_CONTROL_COLOURS = {"baseline": ORANGE, "export": ORANGE, "paper": RED, "tuned": "#cc79a7"}
_LETTERS_PER_INCH, _MOST_TICKS = 12, 12


@dataclass
class Points:
    """One line, or some dots. Pointing at it names its trial, or else shows its text."""

    x: list[float]
    y: list[float]
    trial: int | None = None
    text: str = ""


@dataclass
class Series:
    """Points that are drawn alike. A band fills its outline, and a text is written to the right of its point."""

    mark: Literal["line", "dashes", "dots", "rings", "crosses", "band", "text"]
    colour: str
    points: list[Points]
    label: str = ""  # in the legend
    weight: float = 1  # times the usual width of a line, or size of a dot
    opacity: float = 1


@dataclass
class Scale:
    """A chart's x or y axis. Without ticks or limits, the drawing chooses them."""

    title: str = ""
    ticks: list[tuple[float, str]] | None = None
    limits: tuple[float, float] | None = None
    slanted: bool = False


@dataclass
class Chart:
    x: Scale
    y: Scale
    series: list[Series] = field(default_factory=list)
    title: str = ""
    caption: str = ""
    width: float = 4.4  # inches
    height: float = 3.0

    def __post_init__(self) -> None:
        self.series = [each for each in self.series if each.points]


class Plot(NamedTuple):
    title: str
    note: str
    charts: list[Chart]  # separate, so that they can wrap on a narrow page


def labelled_scale(title: str, places: Sequence[float], texts: Sequence[str], width: float) -> Scale:
    """An x axis of `width` inches with these labels. Crowded labels are left out, and long ones slant."""
    span = (max(places) - min(places)) or 1
    kept: dict[float, str] = {}
    for place, text in sorted(zip(places, texts, strict=True)):
        if not kept or (place - max(kept)) / span >= 0.99 / max(_MOST_TICKS, 4 * width):
            kept[place] = clipped(text, 18)
    letters = width * _LETTERS_PER_INCH * (1 - 1 / max(len(kept), 2)) / span  # per unit of the axis
    fit = all((len(kept[a]) + len(kept[b])) / 2 + 1 <= (b - a) * letters for a, b in pairwise(kept))
    return Scale(title, list(kept.items()), slanted=not fit)


def round_ticks(low: float, high: float, *, whole: bool = False) -> list[tuple[float, str]]:
    """A few round numbers from `low` to `high`."""
    values = MaxNLocator(5, integer=whole, min_n_ticks=1, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [(float(value), f"{value:g}") for value in values if low - 1e-12 <= value <= high + 1e-12]


def interval_chart(title: str, rows: list[tuple[str, float, float, float, str]], width: float) -> Chart:
    """Estimates with their intervals, set against zero. A row is a label, the estimate, its two ends, and a colour."""
    series = [Series("line", BLACK, [Points([0, 0], [-0.5, len(rows) - 0.5])], weight=0.7)]
    for colour in dict.fromkeys(row[-1] for row in rows):
        bars, dots = [], []
        for place, (label, estimate, low, high, own_colour) in enumerate(rows):
            if own_colour == colour:
                text = f"{label}: {estimate:+.2f} points ({low:+.2f} to {high:+.2f})"
                bars.append(Points([low, high], [place, place], text=text))
                dots.append(Points([estimate], [place], text=text))
        series += [Series("line", colour, bars, weight=1.6), Series("dots", colour, dots, weight=1.3)]
    labels = Scale("", [(place, clipped(row[0], 48)) for place, row in enumerate(rows)], (len(rows) - 0.5, -0.5))
    low, high = min(0, *(row[2] for row in rows)), max(0, *(row[3] for row in rows))
    margin = 0.04 * (high - low) or 1
    return Chart(
        Scale(title, limits=(low - margin, high + margin)), labels, series, width=width, height=0.8 + 0.26 * len(rows)
    )


def trial_group(trial: Trial) -> tuple[str, str]:
    """The legend's label and the colour of a search's trial. Each control has its own."""
    if trial.kind == "control":
        return trial.name, _CONTROL_COLOURS.get(trial.name, GREEN)
    if trial.state == "complete":
        return "finished", BLUE
    return ("pruned", GREY) if trial.state == "pruned" else ("not finished", "#56b4e9")


def shades(count: int) -> list[str]:
    """Colours that rise from dark to light."""
    return [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0, 0.9, count))]


def clipped(text: str, length: int) -> str:
    """The text without its middle, if it is too long. Names mostly differ at either end."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-length // 2 :]}"


# Drawing a chart with Matplotlib, as a static figure for a paper.


def as_pdf(chart: Chart) -> bytes:
    pdf = io.BytesIO()
    with figure_style():
        as_figure(chart).savefig(pdf, format="pdf")
    return pdf.getvalue()


def as_figure(chart: Chart) -> Figure:
    figure = Figure((chart.width, chart.height))
    axes = figure.subplots()
    handles = [_draw(axes, series, layer) for layer, series in enumerate(chart.series)]
    axes.autoscale_view()
    axes.set(xlabel=chart.x.title, ylabel=chart.y.title, title=clipped(chart.title, 44))
    for axis, scale in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        if scale.ticks is not None:
            slant: Any = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if scale.slanted else {}
            axis.set_ticks([place for place, _ in scale.ticks], [text for _, text in scale.ticks], **slant)
    axes.spines["left"].set_visible(chart.y.ticks != [])
    axes.set(xlim=chart.x.limits or axes.get_xlim(), ylim=chart.y.limits or axes.get_ylim())
    _add_legend(figure, {each.label: handle for each, handle in zip(chart.series, handles, strict=True) if each.label})
    return figure


def _draw(axes: Axes, series: Series, layer: int) -> Any:
    """Draw a series, and return what stands for it in a legend."""
    style: Any = {"color": series.colour, "alpha": series.opacity, "zorder": 2 + layer}
    if series.mark in ("line", "dashes"):
        lines = [np.column_stack([each.x, each.y]) for each in series.points]
        dashes = "dashed" if series.mark == "dashes" else "solid"
        return axes.add_collection(LineCollection(lines, linewidths=1.1 * series.weight, linestyles=dashes, **style))
    if series.mark == "text":
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        for each in series.points:
            axes.text(each.x[0], each.y[0], f" {each.text}", fontsize=8, va="center", bbox=backing, **style)
        return None
    x, y = np.hstack([[each.x, each.y] for each in series.points])
    if series.mark == "band":
        return axes.fill(x, y, linewidth=0, **style)[0]
    shapes: Any = {"dots": {"linewidths": 0}, "rings": {"facecolor": "white"}, "crosses": {"marker": "x", "lw": 1}}
    return axes.scatter(x, y, s=18 * series.weight**2, **style, **shapes[series.mark])


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Put a legend under the axes, in as many columns as fit. The figure grows to hold it."""
    if labels := [clipped(label, 40) for label in handles]:
        columns = max(1, int(figure.get_figwidth() * 15 / (max(map(len, labels)) + 7)))
        figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(labels) / columns))
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, fontsize=8, columnspacing=1)

"""Figures as plain data. The page draws them with Plotly (`web/charts.js`), and Matplotlib draws them for a paper."""

import io
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from cdcls.plotting import figure_style

_LETTERS, _MOST_TICKS = 40, 14  # that fit along an x axis


@dataclass
class Points:
    """One line, or some dots. Pointing at it names its trial, or else shows its text."""

    x: list[float]
    y: list[float]
    trial: int | None = None
    text: str = ""


@dataclass
class Series:
    """Points that are drawn alike."""

    mark: Literal["line", "dashes", "dots", "crosses"]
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


def labelled_scale(title: str, texts: list[str]) -> Scale:
    """An x axis with these labels at 0, 1, 2 and so on. Crowded labels are left out, and long ones slant."""
    ticks = [(float(place), clipped(text, 18)) for place, text in enumerate(texts)]
    ticks = ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    fit = all((len(one) + len(other)) / 2 + 1 <= _LETTERS / len(ticks) for (_, one), (_, other) in pairwise(ticks))
    return Scale(clipped(title, 40), ticks, (-0.5, len(texts) - 0.5), slanted=not fit)


def round_ticks(low: float, high: float, *, whole: bool = False) -> list[tuple[float, str]]:
    """A few round numbers from `low` to `high`."""
    values = MaxNLocator(5, integer=whole, min_n_ticks=1, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [(float(value), f"{value:g}") for value in values if low - 1e-12 <= value <= high + 1e-12]


def log_ticks(low: float, high: float) -> list[tuple[float, str]]:
    locator = LogLocator(subs=(1, 2, 5)) if high / low < 30 else LogLocator(numticks=5)
    values = [float(value) for value in locator.tick_values(low, high) if 0.999 * low <= value <= 1.001 * high]
    return [(value, f"{value:g}") for value in (values if len(values) > 1 else (low, high))]


def clipped(text: str, length: int) -> str:
    """The text without its middle, if it is too long. Names mostly differ at either end."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-length // 2 :]}"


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
    x, y = np.hstack([[each.x, each.y] for each in series.points])
    style |= {"marker": "x", "linewidths": 1} if series.mark == "crosses" else {"linewidths": 0}
    return axes.scatter(x, y, s=18 * series.weight**2, **style)


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Put a legend under the axes, in as many columns as fit. The figure grows to hold it."""
    if labels := [clipped(label, 40) for label in handles]:
        columns = max(1, int(figure.get_figwidth() * 15 / (max(map(len, labels)) + 7)))
        figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(labels) / columns))
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, fontsize=8, columnspacing=1)

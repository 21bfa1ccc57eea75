"""Drawing a chart with Matplotlib, as a static figure for a paper."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from cdcls.plotting import figure_style
from search.report.charts import Chart, Series, clipped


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

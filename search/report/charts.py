"""Figures as plain data. The page draws them with Plotly (`web/charts.js`), and `drawing.py` draws them for a paper."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from cdcls.plotting import BLUE, GREEN, GREY, ORANGE, RED
from search.record import Trial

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

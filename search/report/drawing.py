"""What the report's figures share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

SCORE = "selection score (%)"

_LETTERS_PER_INCH, _MOST_TICKS = 12, 12


class Plot(NamedTuple):
    title: str
    note: str
    panels: list[Figure]  # separate figures, so that they can wrap on a narrow page


def panel(width: float = 3.2, height: float = 2.7) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    return figure, figure.subplots()


def legend(figure: Figure) -> None:
    """Put a legend under the axes, in as many columns as fit. The figure grows to hold it."""
    axes = figure.axes[0]
    drawn = {str(each.get_label()): each for each in (*axes.collections, *axes.lines)}
    if named := {label: each for label, each in drawn.items() if not label.startswith(("_child", "_nolegend"))}:
        labels = [clipped(label, 40) for label in named]
        columns = max(1, int(figure.get_figwidth() * 15 / (max(map(len, labels)) + 7)))
        figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(named) / columns))
        figure.legend(named.values(), labels, loc="outside lower center", ncols=columns, fontsize=8, columnspacing=1)


def label_ticks(axes: Axes, places: Sequence[float], texts: Sequence[str], width: float) -> None:
    """Label an axis of `width` inches. Crowded labels are left out, and long ones slant."""
    span = (max(places) - min(places)) or 1
    kept: dict[float, str] = {}
    for place, text in sorted(zip(places, texts, strict=True)):
        if not kept or (place - max(kept)) / span >= 0.99 / max(_MOST_TICKS, 4 * width):
            kept[place] = clipped(text, 18)
    letters = width * _LETTERS_PER_INCH * (1 - 1 / max(len(kept), 2)) / span  # per unit of the axis
    if all((len(kept[a]) + len(kept[b])) / 2 + 1 <= (b - a) * letters for a, b in pairwise(kept)):
        axes.set_xticks(list(kept), kept.values())
    else:
        axes.set_xticks(list(kept), kept.values(), rotation=60, ha="right", rotation_mode="anchor")


def clipped(text: str, length: int) -> str:
    """The text without its middle, if it is too long. Names mostly differ at either end."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-length // 2 :]}"

"""The figures of a search. No scale in them holds scores of different epochs."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from scipy.stats import spearmanr

from cdcls.errors import counted
from cdcls.plotting import BLUE, GREEN, GREY, ORANGE, RED
from search.record import Record, Trial, ranking
from search.report.drawing import SCORE, Plot, clipped, label_ticks, legend, panel
from search.report.effects import Effect, Effects, Scores, comparable_scores, fit_effects, tried_values
from search.study import Axis, Range
from search.study.space import contains
from search.wording.labels import setting_text, value_text

CONTROL_STYLES = {
    "baseline": (ORANGE, "--"),
    "paper": (RED, "-."),
    "untrained": (GREEN, ":"),
    "export": (ORANGE, "--"),
    "prototypes": (GREEN, ":"),
    "tuned": (GREEN, "--"),
}


def search_plots(record: Record) -> Iterator[tuple[str, Plot]]:
    space, data = record.manifest.study.space, comparable_scores(record)
    if len(data.scores):
        fitted = fit_effects(space, data)
        yield "effects", _effects(space, data, fitted)
        if len(space) > 1:
            yield "ranking", _ranking(data, fitted)
    yield from (("parallel", _parallel(record)), ("compute", _compute(record)), ("rungs", _rungs(record)))


def _effects(space: dict[str, Axis], data: Scores, fitted: Effects) -> Plot:
    panels = [
        _effect_panel(name, axis, data, fitted.of_axes.get(name))
        for name, axis in space.items()
        if tried_values(axis, data.values[name])
    ]
    limits = [limit for figure in panels for limit in figure.axes[0].get_ylim()]
    for figure in panels:
        figure.axes[0].set_ylim(min(limits), max(limits))
    note = "A dot per trial that the axis acts in"
    if data.epoch:
        note += f", all at epoch {data.epoch}, before early stopping chose among them"
        note += ". Longer training may change the picture"
    if fitted.of_axes:
        note += ". In blue, the fitted score with the other axes held at their average, and its 95% interval"
    return Plot("What each axis does", f"{note}.", panels)


def _effect_panel(name: str, axis: Axis, data: Scores, effect: Effect | None) -> Figure:
    figure, axes = panel()
    tried = tried_values(axis, data.values[name])
    places = np.array(tried if isinstance(axis, Range) else range(len(tried)), float)
    dots = [(places[tried.index(x)], y) for x, y in zip(data.values[name], data.scores, strict=True) if x in tried]
    across, up = np.transpose(dots)
    axes.scatter(across, up, s=12, color=GREY, alpha=0.7, linewidths=0)
    if effect:
        mean, (low, high) = effect.draws.mean(0), np.percentile(effect.draws, [2.5, 97.5], axis=0)
        if isinstance(axis, Range):
            axes.fill_between(places, low, high, color=BLUE, alpha=0.18, linewidth=0)
            axes.plot(places, mean, color=BLUE)
        else:
            axes.vlines(places + 0.15, low, high, color=BLUE)
            axes.plot(places + 0.15, mean, "o", color=BLUE, markersize=4)
    if not isinstance(axis, Range):
        label_ticks(axes, list(places), [value_text(value) for value in tried], 2.5)
        axes.set_xlim(-0.5, len(tried) - 0.5)
    elif axis.log:
        axes.update_datalim([(axis.low, 0), (axis.high, 0)], updatey=False)
        axes.set_xscale("log")
        axes.autoscale_view()
        few_decades = axis.high / axis.low < 30
        ticks = LogLocator(subs=(1, 2, 5)) if few_decades else LogLocator(numticks=5)
        # The default labels are formulas, which this style does not parse.
        axes.xaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter="")
    else:
        axes.update_datalim([(axis.low, 0), (axis.high, 0)], updatey=False)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=isinstance(axis.low, int), min_n_ticks=1))
    axes.set(xlabel=clipped(setting_text(name), 36), ylabel=f"score at epoch {data.epoch} (%)" if data.epoch else SCORE)
    return figure


def _ranking(data: Scores, fitted: Effects) -> Plot:
    title, trials = "Which axis matters most", counted(len(data.scores), "trial")
    if not fitted.ranked:
        note = f"There are too few trials to tell: with {trials}, no effect is large enough to predict held-out ones."
        return Plot(title, f"{note} To measure one setting, use cdcls ablate --from.", [])
    figure, axes = panel(4.6, 0.9 + 0.28 * len(fitted.ranked))
    for row, name in enumerate(fitted.ranked):
        size, low, high = fitted.of_axes[name].size()
        axes.plot([low, high], [row, row], color=(colour := BLUE if low > 0 else GREY))
        axes.plot(size, row, "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(fitted.ranked)), [clipped(setting_text(name), 30) for name in fitted.ranked])
    axes.set(xlabel="its best value over its worst (points)", ylim=(len(fitted.ranked) - 0.5, -0.5))
    note = f"Fitted to {trials}, the curves explain {fitted.explained:.0%} of the variance of held-out ones."
    return Plot(title, f"{note} Grey 95% intervals include zero, and the order among those means nothing.", [figure])


def _parallel(record: Record) -> Plot:
    space, searched = record.manifest.study.space, ranking.of_kind(record, "search")
    complete, pruned = ranking.ranked(searched)[::-1], [trial for trial in searched if trial.state == "pruned"]
    title = "Parallel coordinates"
    if len(space) < 2 or not complete:
        return Plot(title, "", [])

    def lines(trials: list[Trial]) -> list[list[tuple[int, float]]]:
        heights = ([_height(axis, trial.params.get(name)) for name, axis in space.items()] for trial in trials)
        return [[(column, height) for column, height in enumerate(row) if not math.isnan(height)] for row in heights]

    width = max(6.4, 0.9 * len(space) + 1)
    figure, axes = panel(width, 3.5)
    scale = ScalarMappable(Normalize(complete[0].score, complete[-1].score), colormaps["viridis"])
    figure.colorbar(scale, ax=axes, label=f"final {SCORE}")
    colours = scale.to_rgba(np.array([trial.score for trial in complete]))
    axes.add_collection(LineCollection([*filter(None, lines(pruned))], colors=GREY, linewidths=0.5, alpha=0.4))
    axes.add_collection(
        LineCollection([line or [(0, math.nan)] for line in lines(complete)], colors=colours, linewidths=1.6)
    )
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for column, axis in enumerate(space.values()):
        axes.axvline(column, color="black", linewidth=0.7)
        for value in [axis.low, axis.high] if isinstance(axis, Range) else axis[:: math.ceil(len(axis) / 12)]:
            text = clipped(value_text(value), 12)
            axes.text(column + 0.03, _height(axis, value), text, fontsize=8, va="center", bbox=backing)
    label_ticks(axes, range(len(space)), [setting_text(name) for name in space], width - 1.2)
    axes.set(xlim=(-0.1, len(space) - 0.4), ylim=(-0.06, 1.06), yticks=[], frame_on=False)
    note = "A line per trial, which passes by the axes that do not act in it."
    if pruned:
        note += " Pruned trials have no final score, and are grey."
    return Plot(title, note, [figure])


def _height(axis: Axis, value: Any) -> float:
    """A value's place on its axis, from 0 to 1; NaN for a value that the axis does not have."""
    if not contains(axis, value):
        return math.nan
    return axis.position(value) if isinstance(axis, Range) else axis.index(value) / max(1, len(axis) - 1)


def _compute(record: Record) -> Plot:
    ended = sorted(
        (trial for trial in record.trials if trial.ended and trial.kind != "confirm"),
        key=lambda trial: trial.ended or 0,
    )
    minutes = accumulate(trial.seconds / 60 for trial in ended)
    points = [
        (spent, trial.score)
        for spent, trial in zip(minutes, ended, strict=True)
        if trial.kind == "search" and trial.state == "complete"
    ]
    plot = Plot("Best score against compute", "The best of many noisy scores rises even when no trial is better.", [])
    if points:
        figure, axes = panel(4.4, 3.0)
        spent, scores = np.array(points).T
        total = sum(trial.seconds for trial in ended) / 60
        axes.step([*spent, total], np.maximum.accumulate([*scores, 0]), where="post", color=BLUE, label="best so far")
        axes.scatter(spent, scores, s=10, color=BLUE, alpha=0.5)
        _draw_controls(axes, record)
        axes.set(xlabel="worker minutes, controls included", ylabel=SCORE)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        legend(figure)
        plot.panels.append(figure)
    return plot


def _rungs(record: Record) -> Plot:
    panels = []
    for rung in record.manifest.study.rungs():
        pairs = [
            (trial.scores[rung], trial.score)
            for trial in ranking.ranked(ranking.of_kind(record, "search"))
            if rung in trial.scores
        ]
        if len(pairs) >= 2:
            figure, axes = panel()
            early, final = np.array(pairs).T
            axes.scatter(early, final, s=16, color=BLUE)
            varied = len(pairs) > 3 and np.ptp(early) and np.ptp(final)
            title = f"rank correlation {spearmanr(early, final).statistic:.2f}, " if varied else ""
            axes.set(xlabel=f"score at epoch {rung}", ylabel="final score", title=f"{title}{len(pairs)} trials")
            axes.xaxis.set_major_locator(MaxNLocator(4))
            panels.append(figure)
    note = "Only trials that survived have a final score, so this cannot show a slow starter that was stopped."
    return Plot("How well rungs predicted the end", note, panels)


def _draw_controls(axes: Axes, record: Record) -> None:
    for trial in ranking.ranked(ranking.of_kind(record, "control")):
        colour, dashes = CONTROL_STYLES[trial.name]
        axes.axhline(trial.results["select"].score, color=colour, linestyle=dashes, linewidth=1, label=trial.name)

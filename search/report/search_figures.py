"""The figures of how a search went. No scale in them holds scores of different epochs."""

import math
from collections import defaultdict
from itertools import accumulate
from typing import Any

import numpy as np

from cdcls.errors import counted
from cdcls.plotting import BLUE, GREY
from search.record import Record, Trial, ranking
from search.report.charts import (
    BLACK,
    SCORE,
    Chart,
    Plot,
    Points,
    Scale,
    Series,
    clipped,
    labelled_scale,
    shades,
    trial_group,
)
from search.study import Axis, Range
from search.study.space import contains
from search.wording.early_scores import ScorePair, agreement, proxy_pairs, rung_pairs
from search.wording.labels import setting_text, settings_text, value_text

_SHADES = 5  # of final scores


def rungs_plot(record: Record) -> Plot:
    final = "final score under the proxy (%)" if record.manifest.study.search.proxy else "final score (%)"
    by_rung = {rung: rung_pairs(record, rung) for rung in record.manifest.study.rungs()}
    charts = [
        _pairs_chart(each, f"score at epoch {rung} (%)", final) for rung, each in by_rung.items() if len(each) > 1
    ]
    note = (
        "Early stopping judges trials by their scores at these epochs, the rungs. If those predict the final scores, "
        "the dots rise from left to right. Only trials that finished are here, so this cannot show a slow starter "
        "that was pruned."
    )
    return Plot("Did early scores predict the final ones?", note, charts)


def proxy_plot(record: Record) -> Plot:
    pairs = proxy_pairs(record)
    charts = [_pairs_chart(pairs, "score under the proxy (%)", "score at full size (%)")] if len(pairs) > 1 else []
    note = (
        f"The search scored trials more cheaply, under a proxy: {settings_text(record.manifest.study.search.proxy)}. "
        "The controls and the finalists were then trained at full size. If the proxy ranks well, their dots rise to "
        "the right."
    )
    return Plot("Did the proxy predict the full-size scores?", note, charts)


def _pairs_chart(pairs: list[ScorePair], early: str, final: str) -> Chart:
    groups = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: pair.trial.kind == "control"):
        name, colour = trial_group(pair.trial)
        label = name if pair.trial.kind == "control" else "searched"
        groups[label, colour].append(Points([pair.early], [pair.final], pair.trial.number))
    series = [Series("dots", colour, dots, label, weight=1.2) for (label, colour), dots in groups.items()]
    right, wrong = agreement(pairs)
    caption = f"{right:,} of {counted(right + wrong, 'pair')} of trials were in their final order, and {wrong:,} not."
    if not right + wrong:
        caption = "Cannot tell: no two of these trials are far enough apart."
    return Chart(Scale(early), Scale(final), series, caption=caption, width=4.2)


def parallel_plot(record: Record) -> Plot:
    space, searched = record.manifest.study.space, ranking.trials_of_kind(record, "search")
    complete, pruned = ranking.ranked(searched), [trial for trial in searched if trial.state == "pruned"]
    title = "Each trial's settings"
    if len(space) < 2 or not complete:
        return Plot(title, "", [])

    def lines(trials: list[Trial]) -> list[Points]:
        return [line for line in (_across_axes(space, trial) for trial in trials) if line.x]

    series = [Series("line", GREY, lines(pruned), "pruned", weight=0.5, opacity=0.5)]
    bins = _by_score(complete)
    for colour, trials in zip(shades(len(bins)), bins, strict=True):
        label = " to ".join(dict.fromkeys(f"{trial.score:.2f}" for trial in (trials[-1], trials[0])))
        series.append(Series("line", colour, lines(trials), label, weight=1.5))
    uprights, labels = [], []
    for column, axis in enumerate(space.values()):
        uprights.append(Points([column, column], [0, 1]))
        for value in [axis.low, axis.high] if isinstance(axis, Range) else axis[:: math.ceil(len(axis) / 12)]:
            labels.append(Points([column], [_height(axis, value)], text=clipped(value_text(value), 12)))
    series += [Series("line", BLACK, uprights, weight=0.7), Series("text", BLACK, labels)]

    width = max(7.5, 0.9 * len(space) + 1)
    across = labelled_scale("", range(len(space)), [setting_text(name) for name in space], width - 0.6)
    across.limits = -0.2, len(space) - 0.6
    chart = Chart(across, Scale(ticks=[], limits=(-0.06, 1.06)), series, width=width, height=3.6)
    return Plot(
        title,
        "Each line is a trial, coloured by its final score. A line skips the settings that have no effect in "
        "that trial.",
        [chart],
    )


def _by_score(ranked: list[Trial]) -> list[list[Trial]]:
    """The trials in bins of equal width, the lowest first. Empty bins are left out."""
    scores = np.array([trial.score for trial in ranked])
    bins = np.digitize(scores, np.linspace(scores.min(), scores.max(), _SHADES + 1)[1:-1])
    return [[trial for trial, own in zip(ranked, bins, strict=True) if own == each] for each in np.unique(bins)]


def _across_axes(space: dict[str, Axis], trial: Trial) -> Points:
    line = Points([], [], trial.number)
    for column, (name, axis) in enumerate(space.items()):
        if contains(axis, trial.params.get(name)):
            line.x.append(column)
            line.y.append(round(_height(axis, trial.params.get(name)), 3))
    return line


def _height(axis: Axis, value: Any) -> float:
    """A value's place on its axis, from 0 to 1."""
    return axis.position(value) if isinstance(axis, Range) else axis.index(value) / max(1, len(axis) - 1)


def compute_plot(record: Record) -> Plot:
    title = "Best score against time spent"
    ended = [trial for trial in record.trials if trial.ended and trial.kind != "confirm"]
    ended.sort(key=lambda trial: trial.ended or 0)
    minutes = list(accumulate(trial.seconds / 60 for trial in ended))
    dots = [
        Points([spent], [trial.results["select"].score], trial.number)
        for spent, trial in zip(minutes, ended, strict=True)
        if trial.kind == "search" and trial.state == "complete"
    ]
    if not dots:
        return Plot(title, "", [])
    stairs, best = Points([], []), dots[0].y[0]
    for dot in dots:
        stairs.x += dot.x * 2
        stairs.y += [best, best := max(best, dot.y[0])]
    stairs.x.append(minutes[-1])
    stairs.y.append(best)
    series = [Series("line", BLUE, [stairs], "best so far", weight=1.4), Series("dots", BLUE, dots, opacity=0.5)]
    for control in ranking.ranked(ranking.trials_of_kind(record, "control")):
        level = Points([0, minutes[-1]], [control.results["select"].score] * 2, control.number)
        series.append(Series("dashes", trial_group(control)[1], [level], control.name))
    score = f"proxy {SCORE}" if record.manifest.study.search.proxy else SCORE
    chart = Chart(Scale("minutes of work, summed over trials and controls"), Scale(score), series, width=6.4)
    return Plot(title, "The best of many noisy scores rises even when no trial is better.", [chart])

"""The figures of a search. No scale in them holds scores of different epochs."""

import math
from collections import defaultdict
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from cdcls.errors import counted, first_few
from cdcls.plotting import BLUE, GREY
from search.labels import setting_text, settings_text, value_text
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
    round_ticks,
    shades,
    trial_group,
)
from search.results.explanations import ScorePair, agreement, proxy_pairs, rung_pairs
from search.study import Axis, Range
from search.study.space import contains, every_value, size

# The figures of how a search went. No scale in them holds scores of different epochs.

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


# A search's final scores against each searched setting. They show where it looked, and measure no effect.

_FEW_VALUES = 12  # an axis with no more is described value by value

Valued = list[tuple[Trial, Any]]  # trials, each with its value on one axis


def axis_plot(record: Record) -> Plot:
    study, searched = record.manifest.study, ranking.trials_of_kind(record, "search")
    charts = [chart for name in study.space if ranking.ranked(searched) and (chart := _axis_chart(record, name))]
    pruned = any(trial.state == "pruned" for trial in searched)
    _share_y_scale(charts, f"proxy {SCORE}" if study.search.proxy else f"final {SCORE}", with_pruned=pruned)

    note = (
        "A dot is a trial in which the setting has an effect. The search ran one seed, and its trials differ in their "
        "other settings too, so a trend here may be luck. To measure the axes, run `cdcls ablate --axes --from` on "
        "this study."
    )
    if study.search.proxy:
        note += " These trials ran under the proxy, and a setting may have another effect at full size."
    if pruned:
        note += " Pruned trials have no final score, so their crosses show only which value they tried."
    return Plot("Where the search looked", note, charts)


def _axis_values(record: Record, name: str, trials: list[Trial]) -> list[Any]:
    """Each trial's value on an axis, or None where it had no effect."""
    # Before the first launch with this axis, the setting was fixed, and is not among the `params`.
    first = next((trial.created for trial in record.trials if name in trial.params), 0)
    since = max((launch.started for launch in record.manifest.launches if launch.started <= first), default=0)
    return [(trial.params if trial.created >= since else trial.settings.dotted()).get(name) for trial in trials]


def _distinct(axis: Axis, values: list[Any]) -> list[Any]:
    """In the axis's order, and then any that it no longer has."""
    tried = list({repr(value): value for value in values if value is not None}.values())
    if isinstance(axis, Range):
        return sorted(value for value in tried if isinstance(value, int | float))
    return sorted(tried, key=lambda value: axis.index(value) if value in axis else len(axis))


def _axis_chart(record: Record, name: str) -> Chart | None:
    axis = record.manifest.study.space[name]
    searched = [trial for trial in ranking.trials_of_kind(record, "search") if trial.state in ("complete", "pruned")]
    values = _axis_values(record, name, searched)
    if not (tried := _distinct(axis, values)):
        return None
    valued = [(trial, value) for trial, value in zip(searched, values, strict=True) if value in tried]
    finished = [(trial, value) for trial, value in valued if trial.state == "complete"]
    pruned = [(trial, value) for trial, value in valued if trial.state == "pruned"]

    def place(value: Any) -> float:
        if not isinstance(axis, Range):
            return tried.index(value)
        return math.log10(value) if axis.log and min(tried) > 0 else value

    def across(trial: Trial, value: Any) -> float:
        """Trials with the same one of a few values stand a little apart, so that each can be pointed at."""
        if isinstance(axis, Range) and not (isinstance(axis.low, int) and size({name: axis}) <= _FEW_VALUES):
            return place(value)
        return place(value) + (0 if isinstance(axis, Range) and axis.log else 0.3 * (_scatter(trial) - 0.5))

    dots = [Points([across(trial, value)], [trial.results["select"].score], trial.number) for trial, value in finished]
    crosses = [Points([across(trial, value)], [0], trial.number) for trial, value in pruned]
    series = [Series("crosses", GREY, crosses, weight=0.9), Series("dots", BLACK, dots, opacity=0.55)]
    caption = " ".join(filter(None, [_untried(name, axis, tried), _unseen(name, axis, tried, finished)]))
    return Chart(_x_scale(name, axis, tried), Scale(), series, caption=caption, width=4.2, height=2.7)


def _scatter(trial: Trial) -> float:
    """A number from 0 to 1 that is always the same for a trial, and far from that of the next."""
    return trial.number * 0.618034 % 1


def _untried(name: str, axis: Axis, tried: list[Any]) -> str:
    """A sentence on the values that no trial had."""
    if not isinstance(axis, Range) or size({name: axis}) <= _FEW_VALUES:
        untried = [value_text(value) for value in every_value(axis) if value not in tried]
        return f"Never tried: {first_few(untried)}." if untried else ""
    ends = [f"below {value_text(tried[0])}"] if axis.position(tried[0]) > 0.1 else []
    ends += [f"above {value_text(tried[-1])}"] if axis.position(tried[-1]) < 0.9 else []
    return f"Never tried: values {' or '.join(ends)}." if ends else ""


def _unseen(name: str, axis: Axis, tried: list[Any], finished: Valued) -> str:
    """A sentence on the values that only pruned trials had."""
    seen = _distinct(axis, [value for _, value in finished])
    if not seen or len(seen) == len(tried):
        return ""
    if not isinstance(axis, Range) or size({name: axis}) <= _FEW_VALUES:
        unseen = first_few(value_text(value) for value in tried if value not in seen)
        return f"No trial with {unseen} finished, so the figure cannot tell how that would end."
    spans = [axis.position(values[-1]) - axis.position(values[0]) for values in (seen, tried)]
    if spans[0] < 0.8 * spans[1]:
        return f"No trial outside {value_text(seen[0])} to {value_text(seen[-1])} finished."
    return ""


def _x_scale(name: str, axis: Axis, tried: list[Any]) -> Scale:
    title = clipped(name, 40)
    if not isinstance(axis, Range):
        scale = labelled_scale(title, range(len(tried)), [value_text(value) for value in tried], 3.4)
        scale.limits = -0.5, len(tried) - 0.5
        return scale
    low, high = min(axis.low, tried[0]), max(axis.high, tried[-1])
    if axis.log and low > 0:
        locator = LogLocator(subs=(1, 2, 5)) if high / low < 30 else LogLocator(numticks=5)
        values = [value for value in locator.tick_values(low, high) if 0.999 * low <= value <= 1.001 * high]
        ticks = [(math.log10(value), f"{value:g}") for value in (values if len(values) > 1 else (low, high))]
        low, high = math.log10(low), math.log10(high)
        margin = 0.05 * (high - low)
    else:
        ticks = round_ticks(low, high, whole=isinstance(axis.low, int))
        margin = max(0.05 * (high - low), 0.3 if isinstance(axis.low, int) else 0)
    return Scale(title, ticks, (low - (margin or 1), high + (margin or 1)))


def _share_y_scale(charts: list[Chart], title: str, *, with_pruned: bool) -> None:
    """Give the charts one scale of scores, and set the pruned trials in a strip of their own below it."""
    series = [each for chart in charts for each in chart.series]
    scores = [y for each in series if each.mark != "crosses" for points in each.points for y in points.y] or [0, 100]
    margin = max(0.08 * (max(scores) - min(scores)), 0.1)
    low, high = min(scores) - margin, max(scores) + margin
    scale, strip = Scale(title, round_ticks(low, high), (low, high)), 0.16 * (high - low)
    if with_pruned:
        scale = Scale(title, [(low - strip / 2, "pruned"), *round_ticks(low, high)], (low - strip, high))
    for chart in charts:
        chart.y = scale
        crosses = [points for each in chart.series if each.mark == "crosses" for points in each.points]
        for index, points in enumerate(crosses):
            points.y = [low - strip * (0.3, 0.5, 0.7)[index % 3]]
        if with_pruned and chart.x.limits:
            chart.series.insert(0, Series("dashes", GREY, [Points(list(chart.x.limits), [low, low])], weight=0.6))

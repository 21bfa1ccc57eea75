"""The figures of what each searched setting does. They hold final scores alone, and say where those cannot tell."""

import math
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from cdcls.errors import counted, first_few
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
    interval_chart,
    labelled_scale,
    round_ticks,
)
from search.report.effects import FEWEST_TO_RANK, Effect, Effects, axis_values, final_scores, fit_effects, tried_values
from search.study import Axis, Range
from search.study.space import size
from search.wording.early_scores import agreement, proxy_pairs
from search.wording.labels import value_text

_FEW_VALUES = 12  # an axis with no more is described value by value

Valued = list[tuple[Trial, Any]]  # trials, each with its value on one axis


def axis_plots(record: Record) -> dict[str, Plot]:
    study, data = record.manifest.study, final_scores(record)
    if not len(data.scores):
        return {}
    fitted = fit_effects(study.space, data)
    doubt = _doubt(record, len(data.scores), fitted)
    charts = []
    for name in study.space:
        effect = None if doubt else fitted.of_axes.get(name)
        if chart := _axis_chart(record, name, effect, doubt):
            charts.append(chart)
    pruned = any(trial.state == "pruned" for trial in record.trials)
    _share_y_scale(charts, f"proxy {SCORE}" if study.search.proxy else f"final {SCORE}", with_pruned=pruned)

    note = "A dot is the final score of a trial in which the setting has an effect."
    if study.search.proxy:
        note += " These trials ran under the proxy, and a setting may have another effect at full size."
    if pruned:
        note += " Pruned trials have no final score, so their crosses show only which value they tried."
    if doubt:
        remedy = "set `search.early_stopping: none` in a new search" if pruned else "raise `search.trials`"
        note += f" To measure a setting, run `cdcls ablate --from` on this study, or {remedy}."
    else:
        note += " In blue, the fitted score with the other settings held at their average, and its 95% interval."
    plots = {"effects": Plot("What each setting does", note, charts)}
    if not doubt and len(fitted.ranked) > 1:
        plots["ranking"] = _ranking(len(data.scores), fitted)
    return plots


def _doubt(record: Record, finished: int, fitted: Effects) -> str | None:
    """Why the fit is not to be shown, if it is not."""
    if agreement(proxy_pairs(record)).misleads:
        return "the proxy put most confirmed trials in the wrong order"
    if finished < FEWEST_TO_RANK:
        return f"only {counted(finished, 'trial')} finished, and at least {FEWEST_TO_RANK} are needed"
    return None if fitted.ranked else "no setting stands out from the noise"


def _axis_chart(record: Record, name: str, effect: Effect | None, doubt: str | None) -> Chart | None:
    axis = record.manifest.study.space[name]
    searched = [trial for trial in ranking.trials_of_kind(record, "search") if trial.state in ("complete", "pruned")]
    values = axis_values(record, name, searched)
    if not (tried := tried_values(axis, values)):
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
    if effect:
        series += _fit_series(effect, [place(value) for value in effect.values], joined=isinstance(axis, Range))
    caption = " ".join(filter(None, [_finding(name, finished, effect, doubt), _unseen(name, axis, tried, finished)]))
    return Chart(_x_scale(name, axis, tried), Scale(), series, caption=caption, width=4.2, height=2.7)


def _scatter(trial: Trial) -> float:
    """A number from 0 to 1 that is always the same for a trial, and far from that of the next."""
    return trial.number * 0.618034 % 1


def _fit_series(effect: Effect, places: list[float], *, joined: bool) -> list[Series]:
    mean, (low, high) = effect.draws.mean(0).tolist(), np.percentile(effect.draws, [2.5, 97.5], axis=0).tolist()
    if joined:
        outline = Points(places + places[::-1], low + high[::-1])
        return [Series("band", BLUE, [outline], opacity=0.18), Series("line", BLUE, [Points(places, mean)], weight=1.4)]
    beside = [place + 0.28 for place in places]
    bars = [Points([x, x], [bottom, top]) for x, bottom, top in zip(beside, low, high, strict=True)]
    return [Series("line", BLUE, bars, weight=1.4), Series("dots", BLUE, [Points(beside, mean)])]


def _finding(name: str, finished: Valued, effect: Effect | None, doubt: str | None) -> str:
    """What the final scores say of an axis, or why they cannot tell."""
    if doubt:
        return f"Cannot tell: {doubt}."
    if effect is None:
        return f"Cannot tell: {'all finished trials have one value' if finished else 'no trial with it finished'}."
    gain, low, high = effect.size()
    if low <= 0:
        return "Cannot tell: no value finishes clearly above another."
    mean = effect.draws.mean(0)
    best, worst = (value_text(effect.values[index]) for index in (mean.argmax(), mean.argmin()))
    return f"{name}={best} finishes {gain:.1f} points above {name}={worst} (99% interval {low:.1f} to {high:.1f})."


def _unseen(name: str, axis: Axis, tried: list[Any], finished: Valued) -> str:
    """A sentence on the values that only pruned trials had."""
    seen = tried_values(axis, [value for _, value in finished])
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


def _ranking(finished: int, fitted: Effects) -> Plot:
    rows = []
    for name in fitted.ranked:
        gain, low, high = fitted.of_axes[name].size()
        rows.append((name, gain, low, high, BLUE if low > 0 else GREY))
    note = (
        f"The curves were fitted to {counted(finished, 'finished trial')}, and explain {fitted.explained:.0%} of the "
        "variance in the scores of held-out trials. Bars are 99% intervals. Grey ones include zero, and their order "
        "means nothing."
    )
    return Plot(
        "Which setting matters most",
        note,
        [interval_chart("score of the best value minus the worst (points)", rows, 6.4)],
    )

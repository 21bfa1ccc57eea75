"""The report's figures: which ones a study has, and those that searches and ablations share."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cdcls.errors import counted
from cdcls.plotting import BLUE, COLOURS, GREEN, GREY, RED
from search.kinds import kind_of
from search.labels import level_text, value_text
from search.record import Record, Trial, ranking
from search.report.charts import (
    SCORE,
    Chart,
    Plot,
    Points,
    Scale,
    Series,
    interval_chart,
    labelled_scale,
    round_ticks,
    shades,
    trial_group,
)
from search.report.search_figures import axis_plot, compute_plot, parallel_plot, proxy_plot, rungs_plot
from search.results.outcome import Outcome
from search.results.tables import interval_note


def all_plots(outcome: Outcome) -> dict[str, Plot]:
    """The study's plots that have a chart, the most telling first."""
    record, plots = outcome.record, {"differences": _differences(outcome)}
    if outcome.kind.axes():
        plots["axis-curves"] = axes_plot(outcome)
    elif ranking.trials_of_kind(record, "arm"):
        plots |= {"sweep": sweep_plot(outcome), "curves": arm_curves(record)}
    else:
        plots |= {
            "effects": axis_plot(record),
            "curves": trial_curves(record),
            "rungs": rungs_plot(record),
            "proxy": proxy_plot(record),
            "parallel": parallel_plot(record),
            "compute": compute_plot(record),
        }
    return {name: plot for name, plot in plots.items() if plot.charts}


def _differences(outcome: Outcome) -> Plot:
    named = [(each.name, each.comparison) for each in outcome.axes]
    named = named or [(f"{each.name} − {each.against}", each) for each in outcome.overall]
    colours = {"better": GREEN, "worse": RED}
    rows = [
        (label, each.difference, each.low, each.high, colours.get(each.verdict, GREY))
        for label, each in named
        if each.low is not None and each.high is not None
    ]
    title = "Each axis's best value against its worst" if outcome.axes else "Settings against settings"
    if not rows:
        return Plot(title, "", [])
    levels = " or ".join(dict.fromkeys(level_text(each) for _, each in named))
    note = (
        f"A bar is a {levels} interval. {interval_note(outcome)} A grey one includes zero, so either side could lead."
    )
    return Plot(title, note, [interval_chart("difference in test accuracy (points)", rows, 6.4)])


# Learning curves: each trial's score and loss, epoch by epoch.

Curve = dict[int, float]  # epoch → value

_TITLE = "Learning curves"
_ON_THE_LOSS = "The loss never ranks trials, because a method may lower it without learning better features."


def _losses(trial: Trial) -> Curve:
    losses = {epoch: point.losses.get("cross_entropy") for epoch, point in enumerate(trial.curve, 1)}
    return {epoch: loss for epoch, loss in losses.items() if loss is not None}


CURVES: dict[str, Callable[[Trial], Curve]] = {SCORE: attrgetter("scores"), "training cross-entropy": _losses}


def trial_curves(record: Record) -> Plot:
    """A search's trials and controls. Pruned trials are drawn first, so that they hide no other."""
    trials = ranking.trials_of_kind(record, "search") + ranking.trials_of_kind(record, "control")
    trials.sort(key=lambda trial: trial.state != "pruned")
    charts = []
    for label, curve_of in CURVES.items():
        groups = defaultdict(list)
        for trial in trials:
            if trial.curve and (curve := curve_of(trial)):
                groups[trial_group(trial)].append(_points(curve, trial.number))
        series = []
        for (name, colour), lines in groups.items():
            series.append(Series("line", colour, lines, opacity=0.7))
            series.append(Series("crosses" if name == "pruned" else "dots", colour, _ends(lines), name))
        if series:
            charts.append(_by_epoch(series, label))
    note = "A line per trial."
    if any(trial.state == "pruned" for trial in trials):
        note += " A cross marks where one was pruned: stopped early, because it was behind."
    return Plot(_TITLE, f"{note} {_ON_THE_LOSS}", charts)


def arm_curves(record: Record) -> Plot:
    """Each arm's seeds, and their mean."""
    arms, charts = kind_of(record).candidates(), []
    for label, curve_of in CURVES.items():
        curves = {arm: {each.number: curve_of(each) for each in seeds if each.curve} for arm, seeds in arms.items()}
        if label == SCORE and all(len(curve) < 2 for seeds in curves.values() for curve in seeds.values()):
            continue  # without search.score_every, an arm is scored only at its end
        for colours in _arms_by_chart(record, list(arms)):
            series = [each for arm, colour in colours.items() for each in _arm_series(arm, colour, curves[arm])]
            if series:
                charts.append(_by_epoch(series, label))
    has_seeds = any(len(seeds) > 1 for seeds in arms.values())
    note = "A faint line per seed, and a strong one for their mean. " if has_seeds else ""
    return Plot(_TITLE, note + _ON_THE_LOSS, charts)


def _arms_by_chart(record: Record, arms: list[str]) -> list[dict[str, str]]:
    """For each chart, its arms and their colours. Those of a sweep share one, in shades that follow its number."""
    sweeps = sweeps_of(record)
    swept = list(sweeps[0].series.values()) if sweeps else []
    charts = [dict(zip(own, shades(len(own)), strict=True)) for own in swept]
    others = [arm for arm in arms if not any(arm in own for own in swept)]
    if len(charts) == 1 and len(others) <= 2:  # such as the baseline, which is best seen beside the sweep
        return [charts[0] | dict(zip(others, COLOURS[3:], strict=False))]
    for first in range(0, len(others), len(COLOURS)):
        charts.append(dict(zip(others[first:], COLOURS, strict=False)))
    return charts


def _arm_series(arm: str, colour: str, seeds: dict[int, Curve]) -> list[Series]:
    lines = [_points(curve, number) for number, curve in seeds.items() if curve]
    if len(lines) < 2:
        return [Series("line", colour, lines, arm, weight=1.4), Series("dots", colour, _ends(lines))] if lines else []
    by_epoch = defaultdict(list)
    for curve in seeds.values():
        for epoch, value in curve.items():
            by_epoch[epoch].append(value)
    mean = _points({epoch: fmean(values) for epoch, values in sorted(by_epoch.items())})
    mean.text = f"{arm}: the mean of {counted(len(lines), 'seed')}"
    return [
        Series("line", colour, lines, weight=0.7, opacity=0.35),
        Series("dots", colour, _ends(lines), weight=0.7, opacity=0.35),
        Series("line", colour, [mean], arm, weight=1.6),
    ]


def rounded_values(curve: Curve) -> list[float]:
    """To five digits, which keeps the page small."""
    return [float(f"{value:.5g}") for value in curve.values()]


def _points(curve: Curve, trial: int | None = None) -> Points:
    return Points(list(curve), rounded_values(curve), trial)


def _ends(lines: list[Points]) -> list[Points]:
    return [Points(line.x[-1:], line.y[-1:], line.trial) for line in lines]


def _by_epoch(series: list[Series], label: str) -> Chart:
    last = max(line.x[-1] for each in series for line in each.points)
    return Chart(Scale("epoch", round_ticks(1, last, whole=True)), Scale(label), series, height=3.3)


# Arms that differ in one setting, and their accuracy drawn against it.


class Sweep(NamedTuple):
    setting: str
    series: dict[str, dict[str, float]]  # its label → arm → the number, rising


def sweeps_of(record: Record) -> list[Sweep]:
    """The series of arms that differ in one number alone. A series takes three arms, or all that there are."""
    study, found = record.manifest.study, []
    settings = {arm: study.arm_settings(arm).dotted() for arm in study.arms}
    for name in study.set_by_arms():
        alike: dict[str, dict[str, float]] = defaultdict(dict)
        for arm, values in settings.items():
            number = record.manifest.classes if values.get(name) == "classes" else values.get(name)
            if type(number) in (int, float):
                alike[repr(values | {name: None})][arm] = number  # type: ignore[assignment]
        series = [dict(sorted(arms.items(), key=lambda item: item[1])) for arms in alike.values()]
        series = [arms for arms in series if len(set(arms.values())) > 1]
        if any(len(arms) >= min(3, len(settings)) for arms in series):
            labels = [_shared_words(list(arms)) for arms in series]
            if not all(labels) or len(set(labels)) < len(labels):
                labels = [f"{next(iter(arms))}, …" for arms in series]
            found.append(Sweep(name, dict(zip(labels, series, strict=True))))
    return found


def _shared_words(names: list[str]) -> str:
    return " ".join(word for word in names[0].split() if all(word in name.split() for name in names))


def sweep_plot(outcome: Outcome) -> Plot:
    record = outcome.record
    targets: list[Any] = [name for name, info in record.manifest.targets.items() if "test" in info.parts]
    shown = [None, *targets] if len(targets) > 1 else [None]
    charts = [_chart(outcome, sweep, target) for sweep in sweeps_of(record) for target in shown if outcome.comparisons]
    note = (
        "Means over shots and seeds. A bar is the interval of an arm's paired difference, corrected for the number "
        "of comparisons. The arm differs detectably from the one it is compared with if the bar does not reach that "
        "one's accuracy. A ring is an arm without such an interval."
    )
    return Plot("Accuracy against the setting", note, charts)


def _chart(outcome: Outcome, sweep: Sweep, target: str | None) -> Chart:
    tested = {name: mean.accuracy for name, group in outcome.groups.items() if (mean := group.accuracy(target))}
    compared = {each.name: each for each in outcome.comparisons if each.target == target}
    numbers = sorted({number for arms in sweep.series.values() for number in arms.values()})
    places, series = dict(zip(numbers, _places(numbers), strict=True)), []
    for index, (label, arms) in enumerate(sweep.series.items()):
        shift = (index - (len(sweep.series) - 1) / 2) * 0.012  # so that bars do not hide each other
        colour, line, bars, dots, rings = COLOURS[index % len(COLOURS)], Points([], []), [], [], []
        for arm in filter(tested.__contains__, arms):
            x, y = places[arms[arm]] + shift, tested[arm]
            line.x.append(x)
            line.y.append(y)
            point = Points([x], [y], text=f"{arm}: {y:.2f}%")
            if (found := compared.get(arm)) and found.low is not None and found.high is not None:
                ends = np.clip([y + found.low - found.difference, y + found.high - found.difference], 0, 100)
                bars.append(Points([x, x], ends.tolist()))
                dots.append(point)
            else:
                rings.append(point)
        series += [
            Series("line", colour, bars),
            Series("line", colour, [line] if line.x else [], label if len(sweep.series) > 1 else "", weight=1.4),
            Series("dots", colour, dots, weight=1.2),
            Series("rings", colour, rings, weight=1.2),
        ]
    swept = [arm for arms in sweep.series.values() for arm in arms]
    references = dict.fromkeys(compared[arm].against for arm in swept if arm in compared)
    outside = [arm for arm in references if arm not in swept and arm in tested]
    if len(outside) == 1:
        y = tested[outside[0]]
        series.append(Series("dashes", GREY, [Points([0, 1], [y, y], text=f"{outside[0]}: {y:.2f}%")], outside[0]))
    across = labelled_scale(sweep.setting, list(places.values()), [value_text(number) for number in numbers], 3.6)
    title = target or ("average" if len(outcome.record.manifest.targets) > 1 else "")
    return Chart(across, Scale("test accuracy (%)"), series, title)


def axes_plot(outcome: Outcome) -> Plot:
    """A curve for each axis, the largest effect first. They share one scale, so that their heights compare."""
    axes, tested = outcome.kind.axes(), outcome.trial_accuracies
    charts = [_axis_chart(outcome, each.name, axes[each.name]) for each in outcome.axes if tested]
    heights = [y for chart in charts for series in chart.series for points in series.points for y in points.y]
    for chart in charts:
        margin = max(0.08 * (max(heights) - min(heights)), 0.1)
        chart.y.limits = min(heights) - margin, max(heights) + margin
    note = "Each axis is varied alone. A small dot is one seed, and the line joins the means of the seeds."
    return Plot("What each axis does", note, charts)


def _axis_chart(outcome: Outcome, name: str, values: dict[str, Any]) -> Chart:
    line, means, seeds = Points([], []), [], []
    for place, arm in enumerate(values):
        group = outcome.groups.get(arm)
        if group and (mean := group.accuracy()):
            line.x.append(place)
            line.y.append(mean.accuracy)
            means.append(Points([place], [mean.accuracy], text=f"{arm}: {mean.accuracy:.2f}%"))
            tested = [seed.number for seed in group.seeds if seed.number in outcome.trial_accuracies]
            seeds += [Points([place], [outcome.trial_accuracies[number].accuracy], number) for number in tested]
    series = [
        Series("line", BLUE, [line], weight=1.4),
        Series("dots", BLUE, means, weight=1.3),
        Series("dots", GREY, seeds, weight=0.8),
    ]
    across = labelled_scale(name, range(len(values)), [value_text(value) for value in values.values()], 3.4)
    across.limits = -0.3, len(values) - 0.7
    return Chart(across, Scale("test accuracy (%)"), series, width=4.2, height=2.7)


def _places(numbers: list[float]) -> list[float]:
    """The values' positions on the axis.

    From 0 to 1, on the scale that spreads them more evenly. On a logarithmic one, zero is a step to the left.
    """
    scales = [np.array(numbers, float)]
    if numbers[0] >= 0 and len(logs := np.log([number for number in numbers if number])) > 1:
        scales.append(logs if numbers[0] else np.array([logs[0] - np.diff(logs).mean(), *logs]))
    best = max(scales, key=lambda scale: np.diff(scale).min() / np.ptp(scale))
    return list((best - best[0]) / np.ptp(best))

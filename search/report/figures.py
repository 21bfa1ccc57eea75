"""The report's figures. Only the learning curves hold scores of different epochs."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, product
from operator import attrgetter, itemgetter
from typing import Any

from cdcls.errors import first_few
from cdcls.plotting import BLACK, BLUE, COLOURS, GREEN, GREY, ORANGE, RED
from search.labels import level_text, value_text
from search.record import Record, Trial, ranking
from search.report.charts import Chart, Plot, Points, Scale, Series, clipped, labelled_scale, log_ticks, round_ticks
from search.results.outcome import Outcome, targets_with
from search.results.tables import interval_note
from search.study import Range
from search.study.space import every_value, size

Curve = dict[int, float]  # epoch → value
Sweep = dict[str, dict[str, Any]]  # a line's label → its arms → each one's value of the setting

_SCORE = "selection accuracy (%)"
_CONTROL_COLOURS = {"baseline": ORANGE, "export": ORANGE, "paper": RED, "tuned": "#cc79a7"}
_FEW_VALUES = 12  # an axis with no more is drawn and described value by value


def all_plots(outcome: Outcome) -> dict[str, Plot]:
    """The study's plots that have a chart, the most telling first."""
    plots = {"differences": _differences(outcome)}
    if outcome.kind.axes():
        plots["axis-curves"] = _axes_plot(outcome)
    elif ranking.trials_of_kind(outcome.record, "arm"):
        plots |= {"sweep": _sweep_plot(outcome), "curves": _arm_curves(outcome)}
    else:
        plots |= {"effects": _searched_values(outcome.record), "curves": _trial_curves(outcome.record)}
    return {name: plot for name, plot in plots.items() if plot.charts}


def _differences(outcome: Outcome) -> Plot:
    title = "Each axis's best value against its worst" if outcome.axes else "Settings against settings"
    named = {each.name: each.comparison for each in outcome.axes}
    named = named or {f"{each.name} − {each.against}": each for each in outcome.overall}
    labels: list[tuple[float, str]] = []
    series = []
    for label, each in named.items():
        if each.low is not None and each.high is not None:
            colour, row = {"better": GREEN, "worse": RED}.get(each.verdict, GREY), len(labels)
            text = f"{label}: {each.difference:+.2f} points ({each.low:+.2f} to {each.high:+.2f})"
            series.append(Series("line", colour, [Points([each.low, each.high], [row, row], text=text)], weight=1.6))
            series.append(Series("dots", colour, [Points([each.difference], [row], text=text)], weight=1.3))
            labels.append((row, clipped(label, 48)))
    if not labels:
        return Plot(title, "", [])
    rows = Scale("", labels, (len(labels) - 0.5, -0.5))
    zero = Series("line", BLACK, [Points([0, 0], [-0.5, len(labels) - 0.5])], weight=0.7)
    ends = [0, *(x for each in series for x in each.points[0].x)]
    across = Scale("difference in test accuracy (points)", limits=_around(ends))
    chart = Chart(across, rows, [zero, *series], width=6.4, height=0.8 + 0.26 * len(labels))
    levels = " or ".join(dict.fromkeys(map(level_text, named.values())))
    note = f"A bar is a {levels} interval. {interval_note(outcome)} A grey one includes zero: either side could lead."
    return Plot(title, note, [chart])


def _losses(trial: Trial) -> Curve:
    losses = {epoch: point.losses.get("cross_entropy") for epoch, point in enumerate(trial.curve, 1)}
    return {epoch: loss for epoch, loss in losses.items() if loss is not None}


CURVES: dict[str, Callable[[Trial], Curve]] = {_SCORE: attrgetter("scores"), "training cross-entropy": _losses}


def curve_points(curve: Curve, trial: int) -> Points:
    """To five digits, which keeps the page small."""
    return Points(list(curve), [float(f"{value:.5g}") for value in curve.values()], trial)


def _trial_curves(record: Record) -> Plot:
    """A search's trials and controls. Pruned trials are drawn first, so that they hide no other."""
    searched = ranking.trials_of_kind(record, "search")
    groups = {
        ("pruned", GREY): [trial for trial in searched if trial.state == "pruned"],
        ("not finished", COLOURS[-1]): [trial for trial in searched if trial.state not in ("pruned", "complete")],
        ("finished", BLUE): [trial for trial in searched if trial.state == "complete"],
    }
    for control in ranking.trials_of_kind(record, "control"):
        groups[control.name, _CONTROL_COLOURS.get(control.name, GREEN)] = [control]
    note = "A line per trial."
    if groups["pruned", GREY]:
        note += " A cross marks where one was pruned: stopped early, because it was behind."
    return _curves([groups], list(CURVES), note)


def _arm_curves(outcome: Outcome) -> Plot:
    """As many arms share a chart as there are colours."""
    arms = list(outcome.kind.candidates().items())
    by_chart = [
        {(arm, colour): seeds for (arm, seeds), colour in zip(arms[first:], COLOURS, strict=False)}
        for first in range(0, len(arms), len(COLOURS))
    ]
    # Without search.score_every, an arm is scored only at its end.
    has_scores = any(len(trial.scores) > 1 for trial in outcome.record.trials)
    return _curves(by_chart, [title for title in CURVES if has_scores or title != _SCORE], "A line per seed.")


def _curves(by_chart: list[dict[tuple[str, str], list[Trial]]], titles: list[str], note: str) -> Plot:
    """These `CURVES`. A chart has groups of trials, each under its label and its colour."""
    charts = []
    for title, groups in product(titles, by_chart):
        series, last_epoch = [], 0.0
        for (label, colour), trials in groups.items():
            curves = {trial.number: CURVES[title](trial) for trial in trials if trial.curve}
            lines = [curve_points(curve, number) for number, curve in curves.items() if curve]
            ends = [Points(line.x[-1:], line.y[-1:], line.trial) for line in lines]
            series.append(Series("line", colour, lines, opacity=0.7))
            series.append(Series("crosses" if label == "pruned" else "dots", colour, ends, label))
            last_epoch = max([last_epoch, *(end.x[0] for end in ends)])
        if last_epoch:
            epochs = Scale("epoch", round_ticks(1, last_epoch, whole=True))
            charts.append(Chart(epochs, Scale(title), series, height=3.3))
    note += " The loss never ranks trials, because a method may lower it without learning better features."
    return Plot("Learning curves", note, charts)


def sweeps_of(record: Record) -> dict[str, Sweep]:
    """By setting, the lines of arms that differ in that number alone. A line takes three arms, or all there are."""
    study, sweeps = record.manifest.study, {}
    settings = {arm: study.arm_settings(arm).dotted() for arm in study.arms}
    for name in study.set_by_arms():
        alike: dict[str, dict[str, Any]] = defaultdict(dict)
        for arm, values in settings.items():
            number = record.manifest.classes if values.get(name) == "classes" else values.get(name)
            if type(number) in (int, float):
                alike[repr(values | {name: None})][arm] = number
        lines = [dict(sorted(arms.items(), key=itemgetter(1))) for arms in alike.values() if len({*arms.values()}) > 1]
        if any(len(arms) >= min(3, len(settings)) for arms in lines):
            labels = [_shared_words(list(arms)) for arms in lines]
            if not all(labels) or len(set(labels)) < len(labels):
                labels = [f"{next(iter(arms))}, …" for arms in lines]
            sweeps[name] = dict(zip(labels, lines, strict=True))
    return sweeps


def _shared_words(names: list[str]) -> str:
    return " ".join(word for word in names[0].split() if all(word in name.split() for name in names))


def _sweep_plot(outcome: Outcome) -> Plot:
    targets, charts = targets_with(outcome.record, "test"), []
    for setting, sweep in sweeps_of(outcome.record).items() if outcome.comparisons else ():
        values = sorted({value for arms in sweep.values() for value in arms.values()})
        for target in [None, *targets] if len(targets) > 1 else [None]:
            charts.append(_sweep_chart(outcome, setting, values, sweep, target))
            charts[-1].title = target or ("average" if len(targets) > 1 else "")
    note = "A small dot is one seed, and a line joins the means of the seeds. Judge a lead by the paired differences."
    return Plot("Accuracy against the setting", note, charts)


def _axes_plot(outcome: Outcome) -> Plot:
    """A curve for each axis, the largest effect first. They share one scale, so that their heights compare."""
    axes, charts = outcome.kind.axes(), []
    for each in outcome.axes if outcome.trial_accuracies else ():
        charts.append(_sweep_chart(outcome, each.name, list(axes[each.name].values()), {"": axes[each.name]}, None))
    heights = [y for chart in charts for series in chart.series for points in series.points for y in points.y]
    for chart in charts:
        chart.y.limits = _around(heights)
    note = "Each axis is varied alone. A small dot is one seed, and the line joins the means of the seeds."
    return Plot("What each axis does", note, charts)


def _sweep_chart(outcome: Outcome, setting: str, values: list[Any], sweep: Sweep, target: str | None) -> Chart:
    """The arms' test accuracy against the `values` of a setting, which stand at equal distances."""
    tested = {name: mean.accuracy for name, group in outcome.groups.items() if (mean := group.accuracy(target))}
    series = []
    for (label, arms), colour in zip(sweep.items(), cycle(COLOURS)):
        means, seeds = [], []
        for arm in filter(tested.__contains__, arms):
            place = values.index(arms[arm])
            means.append(Points([place], [tested[arm]], text=f"{arm}: {tested[arm]:.2f}%"))
            for seed in outcome.groups[arm].seeds:
                if result := seed.results.get("test"):
                    seeds.append(Points([place], [result.score_on(target) if target else result.score], seed.number))
        line = [Points([mean.x[0] for mean in means], [mean.y[0] for mean in means])] if means else []
        series.append(Series("line", colour, line, label if len(sweep) > 1 else "", weight=1.4))
        series.append(Series("dots", colour, means, weight=1.3))
        series.append(Series("dots", colour, seeds, weight=0.8, opacity=0.4))
    swept = {arm for arms in sweep.values() for arm in arms}
    references = {each.against for each in outcome.overall if each.name in swept and each.against in tested} - swept
    if len(references) == 1:  # such as the baseline
        (name,) = references
        level = Points([0, len(values) - 1], [tested[name]] * 2, text=f"{name}: {tested[name]:.2f}%")
        series.append(Series("dashes", GREY, [level], name))
    return Chart(labelled_scale(setting, list(map(value_text, values))), Scale("test accuracy (%)"), series)


def _around(scores: list[float]) -> tuple[float, float]:
    margin = max(0.08 * (max(scores) - min(scores)), 0.1)
    return min(scores) - margin, max(scores) + margin


def _searched_values(record: Record) -> Plot:
    """A search's final scores against each searched setting. They show where it looked, and measure no effect."""
    study, searched, title = record.manifest.study, ranking.trials_of_kind(record, "search"), "Where the search looked"
    if not (scores := [trial.results["select"].score for trial in ranking.ranked(searched)]):
        return Plot(title, "", [])
    note = (
        "A dot is a trial in which the setting has an effect. The search ran one seed, and its trials differ in their "
        "other settings too, so a trend here may be luck. To measure the axes, run `cdcls ablate --axes --from` on "
        "this study."
    )
    if study.search.proxy:
        note += " These trials ran under the proxy, and a setting may have another effect at full size."
    low, high = _around(scores)
    ticks, strip = round_ticks(low, high), low - 0.1 * (high - low)  # the pruned trials stand below all scores
    if any(trial.state == "pruned" for trial in searched):
        note += " Pruned trials have no final score, so their crosses show only which value they tried."
        ticks, low = [(strip, "pruned"), *ticks], 2 * strip - low
    scale = Scale(f"{'proxy' if study.search.proxy else 'final'} {_SCORE}", ticks, (low, high))
    return Plot(title, note, [chart for name in study.space if (chart := _values_chart(record, name, scale, strip))])


def _values_chart(record: Record, name: str, scores: Scale, strip: float) -> Chart | None:
    axis, searched = record.manifest.study.space[name], ranking.trials_of_kind(record, "search")
    trials = [each for each in searched if each.state in ("complete", "pruned") and each.params.get(name) is not None]
    if not (tried := [trial.params[name] for trial in trials]):
        return None
    if isinstance(axis, Range) and size({name: axis}) > _FEW_VALUES and not any(type(each) is str for each in tried):
        places = [axis.position(value) for value in tried]
        ticks = log_ticks(axis.low, axis.high) if axis.log else round_ticks(axis.low, axis.high)
        limits = min(0, *places) - 0.05, max(1, *places) + 0.05
        across = Scale(clipped(name, 40), [(axis.position(value), text) for value, text in ticks], limits)
        untried = [f"values below {value_text(min(tried))}"] if min(places) > 0.1 else []
        untried += [f"values above {value_text(max(tried))}"] if max(places) < 0.9 else []
    else:
        values = list({repr(value): value for value in [*(every_value(axis) or ()), *tried]}.values())
        # Trials with the same value stand a little apart, so that each can be pointed at.
        places = [values.index(trial.params[name]) + 0.3 * (trial.number * 0.618 % 1 - 0.5) for trial in trials]
        across = labelled_scale(name, list(map(value_text, values)))
        untried = [value_text(value) for value in values if value not in tried]
    dots, crosses = [], []
    for trial, place in zip(trials, places, strict=True):
        if trial.state == "complete":
            dots.append(Points([place], [trial.results["select"].score], trial.number))
        else:
            crosses.append(Points([place], [strip], trial.number))
    series = [Series("crosses", GREY, crosses, weight=0.9), Series("dots", BLACK, dots, opacity=0.55)]
    return Chart(across, scores, series, caption=f"Never tried: {first_few(untried)}." if untried else "")

"""Learning curves: each trial's score and loss, epoch by epoch."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from statistics import fmean

from cdcls.errors import counted
from cdcls.plotting import COLOURS
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.report.charts import SCORE, Chart, Plot, Points, Scale, Series, round_ticks, shades, trial_group
from search.report.sweeps import sweeps_of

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

"""Arms that differ in one number, and their accuracy drawn against it."""

from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cdcls.plotting import COLOURS, GREY
from cdcls.score import mean_accuracy
from search.kinds import kind_of
from search.record import Record, Trial
from search.report.charts import Chart, Plot, Points, Scale, Series, labelled_scale
from search.wording.labels import value_text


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


def sweep_plot(record: Record) -> Plot:
    targets: list[Any] = [name for name, info in record.manifest.targets.items() if "test" in info.parts]
    shown = [None, *targets] if len(targets) > 1 else [None]
    compared = kind_of(record).comparisons()
    charts = [_chart(record, sweep, target) for sweep in sweeps_of(record) for target in shown if compared]
    note = (
        "Means over shots and seeds. A bar is the interval of an arm's paired difference, corrected for the number "
        "of comparisons. The arm differs detectably from the one it is compared with if the bar does not reach that "
        "one's accuracy. A ring is an arm that is compared with no other."
    )
    return Plot("Accuracy against the setting", note, charts)


def _chart(record: Record, sweep: Sweep, target: str | None) -> Chart:
    tested = kind_of(record).tested_groups()
    compared = {each.name: each for each in kind_of(record).comparisons() if each.target == target}
    numbers = sorted({number for arms in sweep.series.values() for number in arms.values()})
    places, series = dict(zip(numbers, _places(numbers), strict=True)), []
    for index, (label, arms) in enumerate(sweep.series.items()):
        shift = (index - (len(sweep.series) - 1) / 2) * 0.012  # so that bars do not hide each other
        colour, line, bars, dots, rings = COLOURS[index % len(COLOURS)], Points([], []), [], [], []
        for arm in filter(tested.__contains__, arms):
            x, y = places[arms[arm]] + shift, _test_accuracy(tested[arm], target)
            line.x.append(x)
            line.y.append(y)
            point = Points([x], [y], text=f"{arm}: {y:.2f}%")
            if found := compared.get(arm):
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
    outside = [arm for arm in references if arm not in swept]
    if len(outside) == 1:
        y = _test_accuracy(tested[outside[0]], target)
        series.append(Series("dashes", GREY, [Points([0, 1], [y, y], text=f"{outside[0]}: {y:.2f}%")], outside[0]))
    across = labelled_scale(sweep.setting, list(places.values()), [value_text(number) for number in numbers], 3.6)
    title = target or ("average" if len(record.manifest.targets) > 1 else "")
    return Chart(across, Scale("test accuracy (%)"), series, title)


def _test_accuracy(seeds: list[Trial], target: str | None) -> float:
    results = [trial.results["test"].accuracies for trial in seeds]
    return fmean(mean_accuracy({target: each[target]} if target else each) for each in results)


def _places(numbers: list[float]) -> list[float]:
    """The values' positions on the axis.

    From 0 to 1, on the scale that spreads them more evenly. On a logarithmic one, zero is a step to the left.
    """
    scales = [np.array(numbers, float)]
    if numbers[0] >= 0 and len(logs := np.log([number for number in numbers if number])) > 1:
        scales.append(logs if numbers[0] else np.array([logs[0] - np.diff(logs).mean(), *logs]))
    best = max(scales, key=lambda scale: np.diff(scale).min() / np.ptp(scale))
    return list((best - best[0]) / np.ptp(best))

"""The report's figures. Each function returns None where a study has nothing to show."""

import math
import warnings
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import spearmanr

from cdcls.plotting import BLUE, GREEN, GREY, ORANGE, RED
from search.record import Record, Trial
from search.results.answer import coverage_text, distinct_comparisons
from search.results.labels import setting_text, value_text
from search.schedule import ranking
from search.study import Axis, Range

_CONTROL_STYLES = {
    "baseline": (ORANGE, "--"),
    "paper": (RED, "-."),
    "untrained": (GREEN, ":"),
    "prototypes": (GREEN, ":"),
    "tuned": (GREEN, "--"),
}
_SCORE = "selection score (%)"


class Plot(NamedTuple):
    title: str
    note: str
    panels: list[Figure]  # separate figures, so that they can wrap on a narrow page


def differences(record: Record) -> Plot | None:
    ablation = record.head.kind == "ablation"
    shown = [each for each in distinct_comparisons(record) if each.target is None or not ablation]
    if not shown:
        return None
    figure, axes = _panel(5.6, 0.9 + 0.26 * len(shown))
    for row, each in enumerate(shown):
        colour = {"better": GREEN, "worse": RED}.get(each.verdict, GREY)
        weight = 1.0 if each.target else 2.2
        axes.plot([each.low, each.high], [row, row], color=colour, linewidth=weight)
        axes.plot(each.difference, row, "o", color=colour, markersize=2.5 + 2 * weight)
    names = [each.target or f"{each.name} − {each.against}" for each in shown]
    axes.set_yticks(range(len(shown)), [_clipped(name, 48) for name in names])
    for label, each in zip(axes.get_yticklabels(), shown, strict=True):
        label.set_fontweight("normal" if each.target or ablation else "bold")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="difference in test accuracy (points)", ylim=(len(shown) - 0.5, -0.5))
    return Plot(
        "Paired differences", f"The 95% intervals cover {coverage_text(record)}. Grey ones include zero.", [figure]
    )


def settings(record: Record) -> Plot | None:
    trials, panels = _scored(record), []
    for name, axis in record.head.study.space.items() if trials else ():
        figure, axes = _panel()
        for state, style in (("pruned", {"marker": "x", "color": GREY}), ("complete", {"color": BLUE})):
            chosen = [trial for trial in trials if trial.state == state]
            places = [_place(axis, trial.settings.dotted().get(name)) for trial in chosen]
            axes.scatter(places, [trial.score for trial in chosen], s=16, linewidths=1, label=state, **style)  # type: ignore[arg-type]
        if isinstance(axis, Range):
            axes.update_datalim([(axis.low, 0), (axis.high, 0)], updatey=False)
            axes.set_xscale("log" if axis.log else "linear")
            if axis.log:  # the default labels are formulas, which this style does not parse
                axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
            elif isinstance(axis.low, int):
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            axes.set_xticks(range(len(axis)), [_clipped(value_text(choice), 14) for choice in axis])
            axes.set_xlim(-0.5, len(axis) - 0.5)
        _draw_controls(axes, record)
        axes.set(xlabel=name, ylabel=_SCORE)
        _legend(figure)
        panels.append(figure)
    return (
        Plot("Score against each setting", "A pruned trial is shown at its last rung's score.", panels)
        if panels
        else None
    )


def parallel(record: Record) -> Plot | None:
    space, trials = record.head.study.space, sorted(_scored(record), key=lambda trial: trial.score or 0)
    if len(space) < 2 or not trials:
        return None
    figure, axes = _panel(max(6.4, 1.15 * len(space) + 1), 3.2)
    values = [trial.settings.dotted() for trial in trials]
    heights = [[_height(axis, each.get(name)) for name, axis in space.items()] for each in values]
    scale = ScalarMappable(Normalize(trials[0].score, trials[-1].score), colormaps["viridis"])
    colours = scale.to_rgba(np.array([trial.score for trial in trials]), alpha=0.8)
    axes.add_collection(LineCollection([list(enumerate(row)) for row in heights], colors=colours, linewidths=1.1))
    for column, axis in enumerate(space.values()):
        axes.axvline(column, color="black", linewidth=0.7)
        for value in [axis.low, axis.high] if isinstance(axis, Range) else axis:
            backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
            axes.text(
                column + 0.03,
                _height(axis, value),
                _clipped(value_text(value), 14),
                fontsize=8,
                va="center",
                bbox=backing,
            )
    axes.set_xticks(range(len(space)), [setting_text(name) for name in space])
    axes.set(xlim=(-0.1, len(space) - 0.55), ylim=(-0.06, 1.06), yticks=[], frame_on=False)
    figure.colorbar(scale, ax=axes, label=_SCORE)
    return Plot("Parallel coordinates", "A line per trial.", [figure])


def curves(record: Record) -> Plot | None:
    trials = [trial for trial in record.trials if trial.curve and trial.kind != "confirm"]
    if not trials:
        return None
    panels = []
    for label, points_of in ((_SCORE, attrgetter("scores")), ("training cross-entropy", _loss_curve)):
        figure, axes = _panel(4.4, 3.3)
        groups: dict[str, list[list[tuple[int, float]]]] = {}
        for trial in trials:
            group = (
                trial.name
                if trial.kind == "control" and trial.name in _CONTROL_STYLES
                else "pruned"
                if trial.state == "pruned"
                else "not stopped"
            )
            if points := list(points_of(trial).items()):
                groups.setdefault(group, []).append(points)
        for group, lines in sorted(groups.items(), key=lambda item: (item[0] in _CONTROL_STYLES, item[0] != "pruned")):
            colour = _CONTROL_STYLES.get(group, (GREY if group == "pruned" else BLUE,))[0]
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=1, alpha=0.7))
            last_epochs, last_values = np.transpose([line[-1] for line in lines])
            axes.scatter(
                last_epochs,
                last_values,
                s=16,
                linewidths=1,
                color=colour,
                marker="x" if group == "pruned" else "o",
                label=group,
                zorder=3,
            )
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if groups:
            _legend(figure)
            panels.append(figure)
    note = "A cross marks where a trial was stopped. Domain tokens give the label away, so the loss never ranks trials."
    return Plot("Learning curves", note, panels)


def compute(record: Record) -> Plot | None:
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
    if not points:
        return None
    figure, axes = _panel(4.4, 3.3)
    spent, scores = np.array(points).T
    total = sum(trial.seconds for trial in ended) / 60
    axes.step([*spent, total], np.maximum.accumulate([*scores, 0]), where="post", color=BLUE, label="best so far")
    axes.scatter(spent, scores, s=10, color=BLUE, alpha=0.5)
    _draw_controls(axes, record)
    axes.set(xlabel="worker minutes, controls included", ylabel=_SCORE)
    axes.set_xlim(left=0)
    _legend(figure)
    return Plot(
        "Best score against compute", "The best of many noisy scores rises even when no trial is better.", [figure]
    )


def rungs(record: Record) -> Plot | None:
    panels = []
    for rung in record.head.study.rungs():
        pairs = [
            (trial.scores[rung], trial.score)
            for trial in ranking.ranked(ranking.of_kind(record, "search"))
            if rung in trial.scores
        ]
        if len(pairs) >= 2:
            figure, axes = _panel()
            early, final = np.array(pairs).T
            axes.scatter(early, final, s=16, color=BLUE)
            varied = len(pairs) > 3 and np.ptp(early) and np.ptp(final)
            title = f"rank correlation {spearmanr(early, final).statistic:.2f}, " if varied else ""
            axes.set(xlabel=f"score at epoch {rung}", ylabel="final score", title=f"{title}{len(pairs)} trials")
            panels.append(figure)
    note = "Only trials that survived have a final score, so this cannot show a slow starter that was stopped."
    return Plot("How well rungs predicted the end", note, panels) if panels else None


def importances(record: Record) -> Plot | None:
    trials = _scored(record)
    if len(trials) < 8 or len(record.head.study.space) < 2 or len({trial.score for trial in trials}) < 2:
        return None
    import optuna

    from search.schedule.sampler import Sampler

    sampled = Sampler(record).optuna_study().trials
    study = optuna.create_study(direction="maximize")
    for frozen, trial in zip(sampled, ranking.of_kind(record, "search"), strict=True):
        if trial.state in ("complete", "pruned") and len(frozen.params) == len(record.head.study.space):
            study.add_trial(
                optuna.create_trial(params=frozen.params, distributions=frozen.distributions, value=trial.score)
            )
    if len(study.trials) < 8:
        return None
    with warnings.catch_warnings(action="ignore"):
        shares = optuna.importance.get_param_importances(
            study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
        )
    figure, axes = _panel(4.4, 0.9 + 0.3 * len(shares))
    axes.barh(list(shares)[::-1], list(shares.values())[::-1], color=GREY)
    axes.set_xlabel("share of importance (PED-ANOVA)")
    note = "Hints, not evidence: Optuna's estimators disagree. To measure a setting, use cdcls ablate --from."
    return Plot("Importances", note, [figure])


PLOTS = (differences, settings, parallel, curves, compute, rungs, importances)


def _panel(width: float = 3.5, height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    return figure, figure.subplots()


def _legend(figure: Figure) -> None:
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, columnspacing=1)


def _scored(record: Record) -> list[Trial]:
    return [trial for trial in ranking.of_kind(record, "search") if trial.state in ("complete", "pruned")]


def _loss_curve(trial: Trial) -> dict[int, float]:
    return {epoch: point.losses["cross_entropy"] for epoch, point in enumerate(trial.curve, 1)}


def _draw_controls(axes: Axes, record: Record) -> None:
    for trial in ranking.ranked(ranking.of_kind(record, "control")):
        colour, dashes = _CONTROL_STYLES[trial.name]
        axes.axhline(trial.results["select"].score, color=colour, linestyle=dashes, linewidth=1, label=trial.name)


def _place(axis: Axis, value: Any) -> float:
    """A number for a range, and a position for a choice; NaN for a value that the axis no longer has."""
    if isinstance(axis, Range):
        return value if isinstance(value, int | float) else math.nan
    return axis.index(value) if value in axis else math.nan


def _height(axis: Axis, value: Any) -> float:
    return axis.position(value) if isinstance(axis, Range) else _place(axis, value) / max(1, len(axis) - 1)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"

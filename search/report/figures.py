"""The report's figures, and those of them that every kind of study has."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from statistics import fmean

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cdcls.plotting import BLUE, GREEN, GREY, RED
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.report.drawing import SCORE, Plot, clipped, legend, panel
from search.report.search_figures import CONTROL_STYLES, search_plots
from search.report.sweeps import sweep_plot, sweeps_of
from search.results.tables import distinct_comparisons
from search.wording.sentences import coverage_text, level_text

Curve = Callable[[Trial], dict[int, float]]  # epoch → value

_ARMS_PER_PANEL = 12


def all_plots(record: Record) -> dict[str, Plot]:
    """The study's plots, the most telling first. One may have no figure, only a note that says why."""
    plots = {"differences": _differences(record)}
    if ranking.of_kind(record, "arm"):
        plots |= {"sweep": sweep_plot(record), "curves": _arm_curves(record)}
    else:
        plots |= dict(search_plots(record)) | {"curves": _trial_curves(record)}
    return {name: plot for name, plot in plots.items() if plot.panels or name == "ranking"}


def _differences(record: Record) -> Plot:
    overall_only = kind_of(record).has_many_comparisons
    shown = [each for each in distinct_comparisons(record) if each.target is None or not overall_only]
    if not shown:
        return Plot("Paired differences", "", [])
    figure, axes = panel(5.6, 0.9 + 0.26 * len(shown))
    for row, each in enumerate(shown):
        colour = {"better": GREEN, "worse": RED}.get(each.verdict, GREY)
        weight = 1.0 if each.target else 2.2
        axes.plot([each.low, each.high], [row, row], color=colour, linewidth=weight)
        axes.plot(each.difference, row, "o", color=colour, markersize=2.5 + 2 * weight)
    names = [each.target or f"{each.name} − {each.against}" for each in shown]
    axes.set_yticks(range(len(shown)), [clipped(name, 48) for name in names])
    for label, each in zip(axes.get_yticklabels(), shown, strict=True):
        label.set_fontweight("normal" if each.target or overall_only else "bold")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set(xlabel="difference on test (points)", ylim=(len(shown) - 0.5, -0.5))
    covered = coverage_text(kind_of(record).current_verdict())
    note = f"The {level_text(shown[0])} intervals cover {covered}. Grey ones include zero."
    return Plot("Paired differences", note, [figure])


def _losses(trial: Trial) -> dict[int, float]:
    return {epoch: point.losses["cross_entropy"] for epoch, point in enumerate(trial.curve, 1)}


_CURVES: dict[str, Curve] = {SCORE: attrgetter("scores"), "training cross-entropy": _losses}
_ON_THE_LOSS = "Domain tokens give the label away, so the loss never ranks trials."


def _trial_curves(record: Record) -> Plot:
    panels = []
    for label, curve_of in _CURVES.items():
        groups: dict[str, list[list[tuple[int, float]]]] = {"pruned": [], "not stopped": []}
        for trial in ranking.of_kind(record, "search") + ranking.of_kind(record, "control"):
            group = trial.name if trial.kind == "control" else "pruned" if trial.state == "pruned" else "not stopped"
            if trial.curve and (points := list(curve_of(trial).items())):
                groups.setdefault(group, []).append(points)
        if any(groups.values()):
            figure, axes = panel(4.4, 3.0)
            for group in filter(groups.get, groups):
                colour = CONTROL_STYLES.get(group, (GREY if group == "pruned" else BLUE,))[0]
                axes.add_collection(LineCollection(groups[group], colors=colour, linewidths=1, alpha=0.7))
                epochs, values = np.transpose([line[-1] for line in groups[group]])
                marker = "x" if group == "pruned" else "o"
                axes.scatter(epochs, values, s=16, linewidths=1, color=colour, marker=marker, label=group, zorder=3)
            panels.append(_by_epoch(figure, axes, label))
    return Plot("Learning curves", f"A cross marks where a trial was stopped. {_ON_THE_LOSS}", panels)


def _arm_curves(record: Record) -> Plot:
    """The learning curves of the arms. Those of a sweep share a panel, in shades that follow its number."""
    trials, sweeps = kind_of(record).candidates(), sweeps_of(record)
    series = [list(arms) for arms in sweeps[0].series.values()] if sweeps else []
    others = [arm for arm in trials if not any(arm in arms for arms in series)]
    colours = [dict(zip(arms, colormaps["viridis"](np.linspace(0, 0.9, len(arms))), strict=True)) for arms in series]
    for first in range(0, len(others), _ARMS_PER_PANEL):
        colours.append({arm: f"C{index}" for index, arm in enumerate(others[first : first + _ARMS_PER_PANEL])})
    panels = []
    for label, curve_of in _CURVES.items():
        means = {arm: _mean_curve([curve_of(trial) for trial in own if trial.curve]) for arm, own in trials.items()}
        if label == SCORE and all(len(curve) < 2 for curve in means.values()):
            continue  # without search.score_every, an arm is scored only at its end
        for shown in colours:
            figure, axes = panel(4.4, 3.0)
            for index, arm in enumerate(shown):
                if curve := means[arm]:
                    style = {"marker": "osD^vP"[index % 6], "linestyle": "--" if index // 6 % 2 else "-"}
                    marks = {"markersize": 3.5, "markevery": max(1, len(curve) // 8)}
                    axes.plot([*curve], [*curve.values()], color=shown[arm], linewidth=1.2, label=arm, **style | marks)  # type: ignore[arg-type]
            if axes.lines:
                panels.append(_by_epoch(figure, axes, label))
    return Plot("Learning curves", f"Means over seeds. {_ON_THE_LOSS}", panels)


def _mean_curve(curves: list[dict[int, float]]) -> dict[int, float]:
    by_epoch = defaultdict(list)
    for curve in curves:
        for epoch, value in curve.items():
            by_epoch[epoch].append(value)
    return {epoch: fmean(values) for epoch, values in sorted(by_epoch.items())}


def _by_epoch(figure: Figure, axes: Axes, label: str) -> Figure:
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend(figure)
    return figure

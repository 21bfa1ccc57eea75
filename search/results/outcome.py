"""A study's result as typed data. The terminal, JSON, the report, MLflow and the model card all render it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from cdcls.data.episodes import Accuracy
from cdcls.errors import InputError
from search.kinds import StudyKind, kind_of
from search.record import Comparison, Record, Trial, Verdict, ranking
from search.record.entries import UNTUNED_CONTROLS, BestModels, Measurements

# What every view shows of a trial: a column in the tables and the data frame, a key in JSON, and a tag in MLflow.
TRIAL_COLUMNS: dict[str, Callable[[Trial], Any]] = {
    "state": lambda trial: trial.state,
    "epochs": lambda trial: len(trial.curve),
}


def columns_of(trial: Trial) -> dict[str, Any]:
    return {name: value_of(trial) for name, value_of in TRIAL_COLUMNS.items()}


@dataclass(frozen=True)
class Scored:
    score: float | None  # on the selection images
    accuracies: list[Accuracy]  # on the test images; empty until it is tested

    def accuracy(self, target: str | None = None, shot: int | None = None) -> Accuracy | None:
        return next((each for each in self.accuracies if (each.target, each.shot) == (target, shot)), None)


@dataclass(frozen=True)
class Model(Scored):
    """One checkpoint, with its features and head."""

    trial: Trial
    chosen: dict[str, Any]  # by tuning, where a target has other features or another head than the trial's


@dataclass(frozen=True)
class Group(Scored):
    """One set of settings, judged by the mean of its seeds."""

    name: str
    seeds: list[Trial]


@dataclass(frozen=True)
class AxisEffect:
    """The values that did best and worst on the selection images, and their difference on the test images."""

    name: str
    best: Any
    worst: Any
    comparison: Comparison


@dataclass(frozen=True)
class LeftOut:
    """How the trial that the other targets would choose does on one target's selection images."""

    target: str
    trial: int
    name: str
    score: float
    stock: float | None  # the starting model's score
    best: float  # that of any trial


@dataclass(frozen=True)
class Outcome:
    record: Record
    kind: StudyKind
    verdict: Verdict | None
    is_earlier: bool  # the study is being extended, and this is its last result

    best_model: Model | None
    against_rivals: list[Comparison]  # the best model against the starting model and the best baseline checkpoint
    by_target: dict[str, Model]
    better_study: Path | None  # the study that this one came from, if its best model is better

    best_settings: Group | None
    groups: dict[str, Group]
    comparisons: list[Comparison]  # of groups: overall, and on each target
    axes: list[AxisEffect]  # the largest first
    trial_accuracies: dict[int, Accuracy]
    left_out: list[LeftOut]

    @property
    def overall(self) -> list[Comparison]:
        return [each for each in self.comparisons if each.target is None]

    @property
    def tested_groups(self) -> list[Group]:
        return [group for group in self.groups.values() if group.accuracies]


def outcome_of(record: Record) -> Outcome:
    kind = kind_of(record)
    verdict, models, best = kind.standing_verdict(), kind.models(), kind.best_trial()
    measured = _measurements(record, verdict, models)
    groups = {
        name: Group(ranking.mean_score(seeds), measured.groups.get(name, []), name, seeds)
        for name, numbers in (verdict.groups if verdict else {}).items()
        if (seeds := [record.trials[number] for number in numbers])
    }
    by_target = {
        target: _target_model(record.trials[number], target, measured)
        for target, number in (models.by_target if models else {}).items()
    }
    comparisons = (verdict and verdict.comparisons) or []
    return Outcome(
        record=record,
        kind=kind,
        verdict=verdict,
        is_earlier=verdict is not None and verdict is not kind.current_verdict(),
        best_model=Model(best.score, measured.best, best, {}) if best else None,
        against_rivals=measured.against_rivals,
        by_target=by_target,
        better_study=_reached_from(record.folder, models.better_study) if models and models.better_study else None,
        best_settings=groups.get(verdict.winner or "") if verdict else None,
        groups=groups,
        comparisons=comparisons,
        axes=_axes(kind, comparisons),
        trial_accuracies=measured.trials,
        left_out=leave_one_target_out(record),
    )


def _reached_from(folder: Path, other: str) -> Path:
    """Another study's folder, which is stored absolute, as a path that is relative if `folder` is."""
    return Path(os.path.normpath(folder / os.path.relpath(other, folder)))


def _measurements(record: Record, verdict: Verdict | None, models: BestModels | None) -> Measurements:
    if verdict is None or verdict.comparisons is None:
        return Measurements()
    if verdict.measurements:
        return verdict.measurements
    # Formats 1 to 3 stored none. Only then is this import, and PyTorch's with it, worth its seconds.
    from search.schedule.verdict import measure

    with suppress(InputError):  # the files of outcomes may be lost, and the rest of the result needs none
        return measure(record, verdict.groups, models)
    return Measurements()


def _target_model(trial: Trial, target: str, measured: Measurements) -> Model:
    selected = trial.results["select"]
    chosen = selected.by_target[target].chosen if target in selected.by_target else {}
    return Model(selected.best_score_on(target), measured.by_target.get(target, []), trial, chosen)


def _axes(kind: StudyKind, comparisons: list[Comparison]) -> list[AxisEffect]:
    effects = [
        AxisEffect(name, values[each.name], values[each.against], each)
        for name, values in kind.axes().items()
        for each in comparisons
        if each.target is None and each.name in values and each.against in values
    ]
    return sorted(effects, key=lambda effect: -effect.comparison.difference)


def targets_with(record: Record, part: str) -> list[str]:
    """The targets that have images in this part."""
    return [name for name, info in record.manifest.targets.items() if part in info.parts]


def leave_one_target_out(record: Record) -> list[LeftOut]:
    targets, trials = targets_with(record, "select"), ranking.ranked_with_controls(record)
    if len(targets) < 2 or len(trials) < 2:
        return []
    trials.sort(key=lambda trial: trial.number)  # or a tie would go to the better on all targets
    scores = [{target: trial.results["select"].score_on(target) for target in targets} for trial in trials]
    stock = next((each for trial, each in zip(trials, scores, strict=True) if trial.name in UNTUNED_CONTROLS), {})
    rows = []
    for target in targets:
        elsewhere = [fmean(score for name, score in each.items() if name != target) for each in scores]
        index, best = elsewhere.index(max(elsewhere)), max(each[target] for each in scores)
        chosen = trials[index]
        rows.append(LeftOut(target, chosen.number, chosen.name, scores[index][target], stock.get(target), best))
    return rows

"""A study's result as typed data. The terminal, JSON, the report, MLflow and the model card all render it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cdcls.errors import InputError
from search.kinds import StudyKind, kind_of
from search.record import Comparison, Record, Trial, Verdict, ranking
from search.record.entries import Accuracy, BestModels, Measurements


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
class Outcome:
    record: Record
    kind: StudyKind
    verdict: Verdict | None
    is_earlier: bool  # the study is being extended, and this is its last result

    best_model: Model | None
    against_rivals: list[Comparison]  # the best model against the starting model and the best baseline checkpoint
    by_target: dict[str, Model]
    better_study: str | None  # the study that this one came from, if its best model is better

    best_settings: Group | None
    groups: dict[str, Group]
    comparisons: list[Comparison]  # of groups: overall, and on each target
    axes: list[AxisEffect]  # the largest first
    trial_accuracies: dict[int, Accuracy]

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
        name: _group(name, [record.trials[number] for number in numbers], measured)
        for name, numbers in (verdict.groups if verdict else {}).items()
        if numbers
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
        better_study=models.better_study if models else None,
        best_settings=groups.get(verdict.winner or "") if verdict else None,
        groups=groups,
        comparisons=comparisons,
        axes=_axes(kind, comparisons),
        trial_accuracies=measured.trials,
    )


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


def _group(name: str, seeds: list[Trial], measured: Measurements) -> Group:
    return Group(ranking.mean_score(seeds), measured.groups.get(name, []), name, seeds)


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

"""The one function from the record to the next work. It changes nothing."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto

from cdcls.settings import Part
from search.record import Record, Trial, Verdict
from search.schedule import ranking
from search.schedule.design import Wanted, confirmations, missing
from search.schedule.seeds import next_seeds
from search.schedule.verdict import adds_seeds

FAILURES_TO_GIVE_UP = 5  # in a row
MOST_WAITING = 16  # suggestions that may wait for clusters; the sampler learns nothing from them meanwhile


@dataclass
class Add:
    wanted: list[Wanted]


@dataclass
class Run:
    trial: Trial
    part: Part


@dataclass
class Cluster:
    trial: Trial


@dataclass
class Copy:
    """The trial's result is already in the record, under another name."""

    trial: Trial
    twin: Trial


@dataclass
class Fail:
    trial: Trial
    reason: str


@dataclass
class GiveUp:
    reason: str


class Signal(Enum):
    SUGGEST = auto()
    DECIDE = auto()
    COMPARE = auto()
    WAIT = auto()
    DONE = auto()


Step = Add | Run | Cluster | Copy | Fail | GiveUp | Signal


def next_step(record: Record, opening: list[Wanted], busy: Set[int]) -> Step:
    """`opening` are the trials that the study names itself, and `busy` those that have a worker."""
    head = record.head
    if reason := _failures_in_a_row(record):
        return GiveUp(reason)
    if wanted := missing(record.trials, opening):
        return Add(wanted)

    waiting = [trial for trial in record.trials if trial.unfinished and trial.number not in busy]
    for trial in waiting:
        if step := _advance(record, trial, busy):
            return step
    if ranking.has_trials_to_suggest(record):
        return Signal.SUGGEST if len(waiting) < max(MOST_WAITING, 3 * len(busy)) else Signal.WAIT
    if any(trial.unfinished and trial.kind != "confirm" for trial in record.trials):
        return Signal.WAIT
    if not _has_succeeded(record) and (failed := [trial for trial in _own(record) if trial.state == "failed"]):
        return GiveUp(f"No trial has succeeded, and {len(failed)} failed. Trial {failed[0].number}: {failed[0].error}")

    verdict = ranking.current_verdict(record)
    if verdict is None and (head.kind != "train" or head.study.test):
        return _towards_verdict(record, busy)
    for trial, part in _owed(record, verdict):
        if not trial.error and (run := _run(record, trial, part, busy)):
            return run
    if busy:
        return Signal.WAIT
    return Signal.COMPARE if verdict and verdict.comparisons is None else Signal.DONE


def _towards_verdict(record: Record, busy: Set[int]) -> Step:
    head, count = record.head, record.head.study.confirm.seeds
    confirming = [each for trial in ranking.finalists(record) for each in confirmations(head, trial, count)]
    if wanted := missing(record.trials, confirming):
        return Add(wanted)
    if busy or any(trial.unfinished for trial in record.trials):
        return Signal.WAIT
    if not adds_seeds(record):
        return Signal.DECIDE
    seeds = [trial for group in ranking.contestants(record).values() for trial in ranking.ranked(group)]
    if lost := next((trial for trial in seeds if not trial.results["select"].outcomes), None):
        return (
            GiveUp(f"Trial {lost.number} cannot be scored again: {lost.error}") if lost.error else Run(lost, "select")
        )
    return Add(wanted) if (wanted := next_seeds(record)) else Signal.DECIDE


def _owed(record: Record, verdict: Verdict | None) -> Iterator[tuple[Trial, Part]]:
    """What complete trials still have to deliver: the winner its weights if they were lost, and each its test."""
    best = ranking.best_trial(record)
    if best and not _is_trained(record, best):
        yield best, "select"
    for trial in ranking.members(record, verdict) if verdict and record.head.has("test") else ():
        if "test" not in trial.results or not trial.results["test"].outcomes:
            yield trial, "test"


def _advance(record: Record, trial: Trial, busy: Set[int]) -> Step | None:
    """What takes an unfinished trial further, unless it has to wait."""
    if trial.training is None:
        assert trial.clusters_from is not None
        baseline = record.trials[trial.clusters_from]
        if record.weights_of(baseline) or baseline.kind == "lost":
            return Cluster(trial)
        if baseline.error:
            return Fail(trial, f"it needs the clusters of trial {baseline.number}: {baseline.error}")
        return None if baseline.unfinished else _run(record, baseline, "select", busy)  # its weights were lost
    if error := record.training_of(trial).error:
        return Fail(trial, error)
    for twin in record.trials:
        if (twin.training, twin.identity) == (trial.training, trial.identity) and twin is not trial:
            if twin.number in busy:
                return None
            if twin.state == "complete" and _is_trained(record, trial):
                return Copy(trial, twin)
    return _run(record, trial, "select", busy)


def _run(record: Record, trial: Trial, part: Part, busy: Set[int]) -> Run | None:
    """Only one job at a time trains a training."""
    shared = any(record.trials[number].training == trial.training for number in busy)
    return None if trial.number in busy or (shared and not _is_trained(record, trial)) else Run(trial, part)


def _is_trained(record: Record, trial: Trial) -> bool:
    return trial.settings.train.epochs == 0 or record.weights_of(trial) is not None


def _own(record: Record) -> list[Trial]:
    return ranking.of_kind(record, "search" if record.head.kind == "search" else "arm")


def _has_succeeded(record: Record) -> bool:
    return any(trial.state in ("complete", "pruned") for trial in _own(record))


def _failures_in_a_row(record: Record) -> str | None:
    """They suggest a cause that would use up the budget. NaN does not, once other trials have worked.

    Nor does a trial that has stopped the study before, or the study could never get past it.
    """
    started, succeeded, row = record.head.launches[-1].started, _has_succeeded(record), 0
    for trial in record.trials:
        fresh = trial.state == "failed" and not trial.retried and (trial.ended or 0) >= started
        row = row + 1 if fresh and not (trial.diverged and succeeded) else 0
        if row == FAILURES_TO_GIVE_UP:
            return f"{row} failed trials in a row stopped the study. Trial {trial.number}: {trial.error}"
    return None

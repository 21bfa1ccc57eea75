"""The one function from the record to the next work. It changes nothing."""

from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, auto

from cdcls.digests import digest
from cdcls.settings import Part
from search.record import Record, Trial
from search.schedule import ranking
from search.schedule.design import Wanted, confirmations

FAILURES_TO_GIVE_UP = 5
MOST_WAITING = 16  # suggestions that may wait for clusters; the sampler learns nothing from them meanwhile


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


Step = Wanted | Run | Cluster | Copy | Fail | GiveUp | Signal


def next_step(record: Record, opening: list[Wanted], busy: Set[int]) -> Step:
    """`opening` are the study's controls or arms, and `busy` the trials that have a worker."""
    head, searched = record.head, ranking.of_kind(record, "search")
    if reason := _hopeless(record):
        return GiveUp(reason)
    if wanted := _first_missing(record, opening):
        return wanted

    waiting = [trial for trial in record.trials if trial.unfinished and trial.number not in busy]
    for trial in waiting:
        if step := _advance(record, trial, busy):
            return step
    if head.kind == "search" and len(searched) < head.study.search.trials and head.exhausted != space_digest(record):
        return Signal.SUGGEST if len(waiting) < max(MOST_WAITING, 3 * len(busy)) else Signal.WAIT
    if any(trial.unfinished and trial.kind != "confirm" for trial in record.trials):
        return Signal.WAIT

    verdict = ranking.current_verdict(record)
    if verdict is None:
        if wanted := _first_missing(
            record, [each for trial in ranking.finalists(record) for each in confirmations(head, trial)]
        ):
            return wanted
        if waiting or busy:
            return Signal.WAIT
        return Signal.DONE if head.kind == "train" else Signal.DECIDE
    for trial in (record.trials[number] for numbers in verdict.groups.values() for number in numbers):
        if head.has("test") and "test" not in trial.results and not trial.error and trial.number not in busy:
            return Run(trial, "test")
    if busy:
        return Signal.WAIT
    return Signal.COMPARE if verdict.comparisons is None else Signal.DONE


def space_digest(record: Record) -> str:
    return digest(record.head.study.model_dump(mode="json", include={"space"}))


def _first_missing(record: Record, wanted: list[Wanted]) -> Wanted | None:
    # Controls are known by name alone: they stay as they are when a fixed setting later becomes an axis.
    present = {
        (trial.kind, trial.name, trial.kind == "control" or trial.settings.train.seed) for trial in record.trials
    }
    keys = ((each, (each.kind, each.name, each.kind == "control" or each.settings.train.seed)) for each in wanted)
    return next((each for each, key in keys if key not in present), None)


def _advance(record: Record, trial: Trial, busy: Set[int]) -> Step | None:
    """What takes an unfinished trial further, unless it has to wait."""
    if trial.training is None:
        assert trial.clusters_from is not None
        baseline = record.trials[trial.clusters_from]
        if record.weights_of(baseline):
            return Cluster(trial)
        if baseline.unfinished:
            return None
        return Fail(
            trial, f"it needs the clusters of trial {baseline.number}: {baseline.error or 'its weights are gone'}"
        )
    if error := record.training_of(trial).error:
        return Fail(trial, error)
    trained = trial.settings.train.epochs == 0 or record.weights_of(trial)
    for other in record.trials:
        if other.training == trial.training and other is not trial:
            if trained and other.identity == trial.identity and other.state == "complete":
                return Copy(trial, other)
            if other.number in busy and (not trained or other.identity == trial.identity):
                return None
    return Run(trial, "select")


def _hopeless(record: Record) -> str | None:
    head = record.head
    own = ranking.of_kind(record, "search" if head.kind == "search" else "arm")
    failed = [trial for trial in own if trial.state == "failed"]
    enough = min(FAILURES_TO_GIVE_UP, head.study.search.trials if head.kind == "search" else len(own))
    first_all_failed = len(failed) >= enough > 0 and all(trial.state == "failed" for trial in own[:enough])
    if first_all_failed and not any(trial.state in ("complete", "pruned") for trial in own):
        return f"No trial has succeeded, and {len(failed)} failed. Trial {failed[0].number}: {failed[0].error}"
    return None

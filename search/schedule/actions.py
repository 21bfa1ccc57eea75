"""`next_action`: what a study does next, given its record and its workers. It writes nothing."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto

from cdcls.settings import Part
from search.kinds import kind_of
from search.kinds.requests import TrialRequest, missing
from search.record import Record, Trial, Verdict, ranking
from search.record.entries import Cause
from search.schedule.verdict import next_seeds

FAILURES_TO_GIVE_UP = 5  # in a row
MOST_WAITING = 16  # suggestions that may wait for clusters; the sampler learns nothing from them meanwhile


@dataclass
class AddTrials:
    requests: list[TrialRequest]


class ConfirmFinalists(AddTrials):
    """A budget may still cut these."""


class AddSeeds(AddTrials):
    """A budget may refuse these."""


@dataclass
class RunJob:
    trial: Trial
    part: Part


@dataclass
class AssignClusters:
    trial: Trial


@dataclass
class CopyResults:
    """The trial's result is already in the record, under another name."""

    trial: Trial
    twin: Trial


@dataclass
class FailTrial:
    trial: Trial
    reason: str
    cause: Cause


@dataclass
class ChooseModels:
    """Complete a verdict of formats 1 to 3, which chose settings alone."""

    verdict: Verdict


@dataclass
class Compare:
    verdict: Verdict


@dataclass
class GiveUp:
    reason: str


class Signal(Enum):
    SUGGEST = auto()
    DECIDE = auto()
    WAIT = auto()
    DONE = auto()


Action = AddTrials | RunJob | AssignClusters | CopyResults | FailTrial | ChooseModels | Compare | GiveUp | Signal


def next_action(record: Record, opening: list[TrialRequest], running: Set[int], workers: int = 1) -> Action:
    """What to do next. `opening` are the trials that the study names itself, and `running` those with a worker."""
    kind = kind_of(record)
    if reason := _failures_in_a_row(record):
        return GiveUp(reason)
    if requests := missing(record.trials, opening + kind.early_confirmations()):
        return AddTrials(requests)

    waiting = [trial for trial in record.trials if trial.unfinished and trial.number not in running]
    # A confirmation that was added early gives way to the trials that the others wait for.
    for trial in sorted(waiting, key=lambda trial: trial.kind == "confirm"):
        if action := _action_for(record, trial, running):
            return action
    if kind.has_trials_to_suggest():
        return Signal.SUGGEST if len(waiting) < max(MOST_WAITING, 3 * len(running)) else Signal.WAIT
    if any(trial.unfinished and trial.kind != "confirm" for trial in record.trials):
        return Signal.WAIT
    if not _has_succeeded(record) and (failed := [trial for trial in _main_trials(record) if trial.state == "failed"]):
        return GiveUp(f"No trial has succeeded, and {len(failed)} failed. Trial {failed[0].number}: {failed[0].error}")

    verdict = kind.current_verdict()
    if verdict is None and kind.needs_verdict:
        return _towards_verdict(record, running, workers)
    if verdict and not verdict.models and kind.checkpoints():
        return ChooseModels(verdict)
    for trial, part in _remaining_jobs(record, verdict):
        if not trial.error and (run := _job_unless_busy(record, trial, part, running)):
            return run
    if running:
        return Signal.WAIT
    return Compare(verdict) if verdict and not verdict.measurements else Signal.DONE


def _towards_verdict(record: Record, running: Set[int], workers: int) -> Action:
    """Confirm the finalists, add seeds where they are needed, and then decide."""
    kind = kind_of(record)
    if requests := missing(record.trials, kind.confirmations()):
        return ConfirmFinalists(requests)
    if running or any(trial.unfinished for trial in record.trials):
        return Signal.WAIT
    if not kind.adds_seeds or record.manifest.cuts.no_added_seeds:
        return Signal.DECIDE
    for trial in (trial for seeds in kind.candidates().values() for trial in ranking.ranked(seeds)):
        if trial.results["select"].outcomes:
            continue
        if trial.error:
            return GiveUp(f"Trial {trial.number} cannot be scored again: {trial.error}")
        return RunJob(trial, "select")  # its file of outcomes was lost
    requests = next_seeds(record, workers)
    return AddSeeds(requests) if requests else Signal.DECIDE


def _remaining_jobs(record: Record, verdict: Verdict | None) -> Iterator[tuple[Trial, Part]]:
    """What complete trials still have to deliver: the best its weights if they were lost, and each its test."""
    models = verdict.models if verdict else kind_of(record).choose_models()
    if models and not record.has_final_weights(record.trials[models.best]):
        yield record.trials[models.best], "select"
    for trial in ranking.trials_in(record, verdict) if verdict and record.manifest.has("test") else ():
        if "test" not in trial.results or not trial.results["test"].outcomes:
            yield trial, "test"


def _action_for(record: Record, trial: Trial, running: Set[int]) -> Action | None:
    """What takes an unfinished trial further, unless it has to wait."""
    if trial.training is None:
        assert trial.clusters_from is not None
        baseline = record.trials[trial.clusters_from]
        if record.weights_of(baseline) or baseline.kind == "lost":
            return AssignClusters(trial)
        if baseline.error:
            reason = (
                f"its domains.count groups the source's classes by the trained baseline, trial {baseline.number}, "
                f"which did not finish: {baseline.error}"
            )
            return FailTrial(trial, reason, "diverged" if baseline.cause == "diverged" else "error")
        if baseline.unfinished:
            return None
        return _job_unless_busy(record, baseline, "select", running)  # its weights were lost
    training = record.training_of(trial)
    if training.error:
        return FailTrial(trial, training.error, training.cause or "error")
    for twin in record.trials:
        if (twin.training, twin.identity) == (trial.training, trial.identity) and twin is not trial:
            if twin.number in running:
                return None
            if twin.state == "complete" and record.has_final_weights(trial):
                return CopyResults(trial, twin)
    return _job_unless_busy(record, trial, "select", running)


def _job_unless_busy(record: Record, trial: Trial, part: Part, running: Set[int]) -> RunJob | None:
    """A job for the trial, unless another job is training the same weights."""
    shared = any(record.trials[number].training == trial.training for number in running)
    return None if trial.number in running or (shared and not record.has_final_weights(trial)) else RunJob(trial, part)


def _main_trials(record: Record) -> list[Trial]:
    return ranking.trials_of_kind(record, kind_of(record).trial_kind)


def _has_succeeded(record: Record) -> bool:
    return any(trial.state in ("complete", "pruned") for trial in _main_trials(record))


def _failures_in_a_row(record: Record) -> str | None:
    """Why the study should give up, if so many trials in a row failed that the rest would probably fail too.

    A diverged trial does not count once others have worked. Nor does one that has stopped the study before, or the
    study could never get past it.
    """
    started, succeeded, row = record.manifest.launches[-1].started, _has_succeeded(record), 0
    for trial in record.trials:
        fresh = trial.state == "failed" and not trial.retried and (trial.ended or 0) >= started
        row = row + 1 if fresh and not (trial.cause == "diverged" and succeeded) else 0
        if row == FAILURES_TO_GIVE_UP:
            return f"{row} failed trials in a row stopped the study. Trial {trial.number}: {trial.error}"
    return None

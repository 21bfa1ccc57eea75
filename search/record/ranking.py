"""Ranking trials by their scores on the selection images. Test scores are only reported, never ranked."""

from statistics import fmean

from cdcls.storage import digest
from search.record.entries import CLUSTERING_BASELINE, Trial, Verdict
from search.record.folder import Record


def trials_of_kind(record: Record, kind: str) -> list[Trial]:
    """A baseline that is only there for its clusters does not count as a control."""
    trials = [trial for trial in record.trials if trial.kind == kind]
    return [trial for trial in trials if kind != "control" or trial.name != CLUSTERING_BASELINE]


def ranked(trials: list[Trial]) -> list[Trial]:
    """The complete trials, best first. A tie goes to the earlier trial, and so to a control."""
    complete = [trial for trial in trials if trial.state == "complete" and "select" in trial.results]
    return sorted(complete, key=lambda trial: (-trial.results["select"].score, trial.number))


def ranked_with_controls(record: Record) -> list[Trial]:
    return ranked(trials_of_kind(record, "control") + trials_of_kind(record, "search"))


def mean_score(trials: list[Trial]) -> float | None:
    """The mean selection score of the seeds that completed; None while any is unfinished."""
    if any(trial.unfinished for trial in trials) or not (complete := ranked(trials)):
        return None
    return fmean(trial.results["select"].score for trial in complete)


def best_group(groups: dict[str, list[Trial]]) -> str | None:
    scores = {name: score for name, trials in groups.items() if (score := mean_score(trials)) is not None}
    return max(scores, key=scores.__getitem__, default=None)


def best_searched(record: Record, groups: dict[str, list[Trial]]) -> str | None:
    """The best of the groups that are no control's."""
    controls = {control.name for control in trials_of_kind(record, "control")}
    return best_group({name: trials for name, trials in groups.items() if name not in controls})


def seeds_of(record: Record, trial: Trial) -> list[Trial]:
    seeds = [other for other in record.trials if other.of == trial.number]
    return sorted(seeds, key=lambda seed: seed.settings.train.seed)[: record.manifest.study.confirm.most_seeds]


def space_digest(record: Record) -> str:
    study = record.manifest.study
    parts = {"space", "when"} if study.when else {"space"}
    return digest(study.model_dump(mode="json", include=parts, exclude_none=True))


def trials_in(record: Record, verdict: Verdict) -> list[Trial]:
    """The trials that a verdict has tested."""
    numbers = [number for group in verdict.groups.values() for number in group]
    numbers += verdict.models.numbers if verdict.models else []
    return [record.trials[number] for number in dict.fromkeys(numbers)]


def original(record: Record, trial: Trial) -> Trial:
    """The trial that a seed confirms, or else the trial itself."""
    return trial if trial.of is None else record.trials[trial.of]

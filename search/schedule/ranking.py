"""Who is ahead. Only selection scores of complete trials are looked at here."""

from statistics import fmean

from cdcls.digests import digest
from search.record import Record, Trial, Verdict
from search.record.entries import CLUSTERING_BASELINE


def of_kind(record: Record, kind: str) -> list[Trial]:
    trials = [trial for trial in record.trials if trial.kind == kind]
    return [trial for trial in trials if kind != "control" or trial.name != CLUSTERING_BASELINE]


def ranked(trials: list[Trial]) -> list[Trial]:
    """Best first. A tie goes to the earlier trial, and so to a control."""
    complete = [trial for trial in trials if trial.state == "complete" and "select" in trial.results]
    return sorted(complete, key=lambda trial: (-trial.results["select"].score, trial.number))


def mean_score(trials: list[Trial]) -> float | None:
    """Over the seeds that completed; None while any is unfinished."""
    if any(trial.unfinished for trial in trials) or not (complete := ranked(trials)):
        return None
    return fmean(trial.results["select"].score for trial in complete)


def best_group(groups: dict[str, list[Trial]]) -> str | None:
    scores = {name: score for name, trials in groups.items() if (score := mean_score(trials)) is not None}
    return max(scores, key=scores.__getitem__, default=None)


def best_searched(record: Record, groups: dict[str, list[Trial]]) -> str | None:
    """The best of the groups that are no control's."""
    controls = {control.name for control in of_kind(record, "control")}
    return best_group({name: trials for name, trials in groups.items() if name not in controls})


def finalists(record: Record) -> list[Trial]:
    """The trials to confirm, the controls among them."""
    count = record.head.study.confirm.finalists
    if record.head.kind != "search" or not count:
        return []
    controls = [trial for trial in of_kind(record, "control") if trial.state == "complete"]
    return controls + ranked(of_kind(record, "search"))[:count]


def seeds_of(record: Record, trial: Trial) -> list[Trial]:
    seeds = [other for other in record.trials if other.of == trial.number]
    return sorted(seeds, key=lambda seed: seed.settings.train.seed)[: record.head.study.most_seeds]


def arms(record: Record) -> dict[str, list[Trial]]:
    """Each arm of the study as it is now, with the seeds that it asks for."""
    study, trials = record.head.study, of_kind(record, "arm")

    def seeds(name: str) -> list[Trial]:
        first = int(study.arms.get(name, {}).get("train.seed", study.trial.train.seed))
        by_index = {(trial.settings.train.seed - first) % 2**31: trial for trial in trials if trial.name == name}
        return [by_index[index] for index in range(study.most_seeds) if index in by_index]

    return {name: seeds(name) for name in study.arms or ["trial"]}


def contestants(record: Record) -> dict[str, list[Trial]]:
    """The finalists or the arms, each with its seeds."""
    if record.head.kind == "search":
        return {trial.name: seeds_of(record, trial) for trial in finalists(record)}
    return arms(record)


def basis(record: Record) -> str:
    """Changes whenever a verdict has to be reached anew."""
    study = record.head.study
    standing = [
        trial.number for trial in record.trials if trial.kind != "confirm" and trial.state not in ("failed", "dropped")
    ]
    if not study.arms:
        return digest([standing, None, study.confirm.model_dump(exclude_none=True)])
    return digest([standing, study.pairs(), [study.seeds, study.max_seeds] if study.max_seeds else study.seeds])


def space_digest(record: Record) -> str:
    study = record.head.study
    parts = {"space", "when"} if study.when else {"space"}
    return digest(study.model_dump(mode="json", include=parts, exclude_none=True))


def has_trials_to_suggest(record: Record) -> bool:
    head = record.head
    within_budget = head.kind == "search" and len(of_kind(record, "search")) < head.study.search.trials
    return within_budget and head.exhausted != space_digest(record)


def current_verdict(record: Record) -> Verdict | None:
    if has_trials_to_suggest(record):  # the search has been extended since
        return None
    current = basis(record)
    for verdict in reversed(record.head.verdicts):
        if verdict.basis == current and all(trial.state == "complete" for trial in members(record, verdict)):
            return verdict
    return None


def members(record: Record, verdict: Verdict) -> list[Trial]:
    return [record.trials[number] for numbers in verdict.groups.values() for number in numbers]


def best_trial(record: Record) -> Trial | None:
    """After confirmation it is the winner's first seed, never its luckiest."""
    verdict = current_verdict(record)
    if verdict and verdict.winner:
        return record.trials[verdict.groups[verdict.winner][0]]
    if record.head.kind == "search":
        return next(iter(ranked(of_kind(record, "control") + of_kind(record, "search"))), None)
    groups = {name: [trial for trial in trials if trial.state == "complete"] for name, trials in arms(record).items()}
    winner = best_group(groups)
    return groups[winner][0] if winner else None


def original(record: Record, trial: Trial) -> Trial:
    """The trial that a seed confirms, or else the trial itself."""
    return trial if trial.of is None else record.trials[trial.of]


def tested_trials(record: Record, numbers: list[int]) -> list[Trial]:
    return [record.trials[number] for number in numbers if "test" in record.trials[number].results]

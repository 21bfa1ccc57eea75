"""Who is ahead. Only selection scores of complete trials are looked at here."""

from statistics import fmean

from cdcls.digests import digest
from search.record import Record, Trial, Verdict
from search.record.entries import CLUSTERING_BASELINE


def of_kind(record: Record, kind: str) -> list[Trial]:
    return [trial for trial in record.trials if trial.kind == kind and trial.name != CLUSTERING_BASELINE]


def ranked(trials: list[Trial]) -> list[Trial]:
    """Best first. A tie goes to the earlier trial, and so to a control."""
    complete = [trial for trial in trials if trial.state == "complete" and "select" in trial.results]
    return sorted(complete, key=lambda trial: (-trial.results["select"].score, trial.number))


def mean_score(trials: list[Trial]) -> float | None:
    """Over seeds; None unless every one of them completed."""
    if trials and len(ranked(trials)) == len(trials):
        return fmean(trial.results["select"].score for trial in trials)
    return None


def best_group(groups: dict[str, list[Trial]]) -> str | None:
    scores = {name: score for name, trials in groups.items() if (score := mean_score(trials)) is not None}
    return max(scores, key=scores.__getitem__, default=None)


def finalists(record: Record) -> list[Trial]:
    """The trials to confirm, the controls among them."""
    count = record.head.study.confirm.finalists
    if record.head.kind != "search" or not count:
        return []
    controls = [trial for trial in of_kind(record, "control") if trial.state == "complete"]
    return controls + ranked(of_kind(record, "search"))[:count]


def seeds_of(record: Record, trial: Trial) -> list[Trial]:
    return [other for other in record.trials if other.of == trial.number][: record.head.study.confirm.seeds]


def arms(record: Record) -> dict[str, list[Trial]]:
    study, trials = record.head.study, of_kind(record, "arm")
    return {name: [trial for trial in trials if trial.name == name][: study.seeds] for name in study.arms or ["trial"]}


def basis(record: Record) -> str:
    """Changes whenever a verdict has to be reached anew."""
    study = record.head.study
    ended = [trial.number for trial in record.trials if trial.kind != "confirm" and trial.state != "failed"]
    return digest(
        [ended, study.pairs() if study.arms else None, study.seeds if study.arms else study.confirm.model_dump()]
    )


def current_verdict(record: Record) -> Verdict | None:
    current = basis(record)
    return next((verdict for verdict in reversed(record.head.verdicts) if verdict.basis == current), None)


def best_trial(record: Record) -> Trial | None:
    """After confirmation it is the winner's first seed, never its luckiest."""
    verdict = current_verdict(record)
    if verdict and verdict.winner:
        return record.trials[verdict.groups[verdict.winner][0]]
    if record.head.kind == "search":
        return next(iter(ranked(of_kind(record, "control") + of_kind(record, "search"))), None)
    groups = {name: [trial for trial in trials if not trial.unfinished] for name, trials in arms(record).items()}
    winner = best_group(groups)
    return groups[winner][0] if winner else None


def needed_trainings(record: Record) -> set[str | None]:
    """The trainings whose weights are kept."""
    leaders = ranked(of_kind(record, "search"))[: max(record.head.study.confirm.finalists, 3)]
    others = [
        trial for trial in record.trials if trial.unfinished or (trial.kind != "search" and trial.state == "complete")
    ]
    return {trial.training for trial in leaders + others}


def tested_trials(record: Record, numbers: list[int]) -> list[Trial]:
    return [record.trials[number] for number in numbers if "test" in record.trials[number].results]

"""Leave-one-target-out: how a winner chosen on the other targets does on each one, from stored selection scores."""

from statistics import fmean
from typing import NamedTuple

from cdcls.score import mean_accuracy
from search.record import Record, Trial, ranking
from search.record.entries import UNTUNED_CONTROLS

CAVEAT = (
    "The sampler, early stopping and tuning saw all the targets, so this flatters what a new domain would get. "
    "Scores are one seed's, on selection images."
)


class LeftOut(NamedTuple):
    target: str
    trial: int  # that the other targets choose
    name: str
    score: float  # of that trial on this target
    stock: float | None  # of the untrained model
    best: float  # of any trial


def leave_one_target_out(record: Record) -> list[LeftOut]:
    targets = [name for name, info in record.manifest.targets.items() if "select" in info.parts]
    trials = ranking.ranked_with_controls(record)
    if len(targets) < 2 or len(trials) < 2:
        return []
    trials.sort(key=lambda trial: trial.number)  # or a tie would go to the better on all targets
    scores = [{target: _score(trial, target) for target in targets} for trial in trials]
    stock = next((each for trial, each in zip(trials, scores, strict=True) if trial.name in UNTUNED_CONTROLS), {})
    rows = []
    for target in targets:
        elsewhere = [fmean(score for name, score in each.items() if name != target) for each in scores]
        index, best = elsewhere.index(max(elsewhere)), max(each[target] for each in scores)
        chosen = trials[index]
        rows.append(LeftOut(target, chosen.number, chosen.name, scores[index][target], stock.get(target), best))
    return rows


def _score(trial: Trial, target: str) -> float:
    return mean_accuracy({target: trial.results["select"].accuracies[target]})

"""Asynchronous successive halving (ASHA), as a function of the record: there is no state to lose."""

import numpy as np

from search.record import Trial


def should_prune(trial: Trial, score: float, trials: list[Trial], rungs: list[int], reduction: int) -> bool:
    """Whether `score`, at the trial's latest epoch, is outside the top share of those that got there before."""
    epoch = len(trial.curve)
    if trial.kind != "search" or epoch not in rungs:
        return False
    rivals = [other for other in trials if other.kind == "search" and other is not trial and len(other.curve) >= epoch]
    scores = [point.score for point in (rival.curve[epoch - 1] for rival in rivals) if point.score is not None]
    return bool(scores) and bool(score < np.percentile(scores, (1 - 1 / reduction) * 100))

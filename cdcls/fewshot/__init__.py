"""Splits, episodes, evaluation and intervals."""

from cdcls.fewshot.evaluation import Evaluator, accuracy
from cdcls.fewshot.intervals import Interval, PairedOutcomes, paired_interval
from cdcls.fewshot.targets import (
    Episodes,
    Pool,
    Target,
    evaluation_episodes,
    split_target,
    split_targets,
    uneven_evaluation,
)

__all__ = [
    "Episodes",
    "Evaluator",
    "Interval",
    "PairedOutcomes",
    "Pool",
    "Target",
    "accuracy",
    "evaluation_episodes",
    "paired_interval",
    "split_target",
    "split_targets",
    "uneven_evaluation",
]

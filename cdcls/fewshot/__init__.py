"""Splits, episodes, evaluation and intervals."""

from cdcls.fewshot.episodes import Episodes, evaluation_episodes, uneven_evaluation
from cdcls.fewshot.evaluation import Evaluator, accuracy, episode_interval
from cdcls.fewshot.intervals import Interval, PairedOutcomes, paired_interval
from cdcls.fewshot.targets import Pool, Target, split_target

__all__ = [
    "Episodes",
    "Evaluator",
    "Interval",
    "PairedOutcomes",
    "Pool",
    "Target",
    "accuracy",
    "episode_interval",
    "evaluation_episodes",
    "paired_interval",
    "split_target",
    "uneven_evaluation",
]

"""Splits, episodes, evaluation and intervals."""

from cdcls.fewshot.classifier import FewShotClassifier
from cdcls.fewshot.episodes import Episodes, episode_count, evaluation_episodes, uneven_twin
from cdcls.fewshot.evaluation import Evaluator, accuracy, episode_interval
from cdcls.fewshot.intervals import Cell, Interval, paired_interval
from cdcls.fewshot.splits import Pool, Target, split_target

__all__ = [
    "Cell",
    "Episodes",
    "Evaluator",
    "FewShotClassifier",
    "Interval",
    "Pool",
    "Target",
    "accuracy",
    "episode_count",
    "episode_interval",
    "evaluation_episodes",
    "paired_interval",
    "split_target",
    "uneven_twin",
]

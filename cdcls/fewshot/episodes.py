"""The episodes of an evaluation."""

import numpy as np

from cdcls.adapt import make_head
from cdcls.data.episodes import Episodes, sample_episodes
from cdcls.settings import AdaptSettings, EvaluationSettings


def evaluation_episodes(evaluation: EvaluationSettings, shot: int, labels: np.ndarray, units: np.ndarray) -> Episodes:
    groups = units if evaluation.disjoint_groups else None
    return sample_episodes(
        labels, evaluation.way, shot, evaluation.queries, evaluation.episodes, evaluation.seed, groups
    )


def episode_count(evaluation: EvaluationSettings, adapt: AdaptSettings) -> int:
    expensive = make_head(adapt).trains_tokens
    return min(evaluation.episodes, evaluation.finetune_episodes) if expensive else evaluation.episodes

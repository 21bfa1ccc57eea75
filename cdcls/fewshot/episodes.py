"""The episodes of an evaluation."""

import numpy as np

from cdcls.adapt import make_head
from cdcls.data.episodes import Episodes, sample_episodes, unbalanced
from cdcls.settings import AdaptSettings, EvaluationSettings


def evaluation_episodes(evaluation: EvaluationSettings, shot: int, labels: np.ndarray, units: np.ndarray) -> Episodes:
    groups = units if evaluation.disjoint_groups else None
    episodes = sample_episodes(
        labels, evaluation.way, shot, evaluation.queries, evaluation.episodes, evaluation.seed, groups
    )
    return unbalanced(episodes, labels, evaluation.seed, groups) if evaluation.balance == "dirichlet" else episodes


def episode_count(evaluation: EvaluationSettings, adapt: AdaptSettings) -> int:
    expensive = make_head(adapt).trains_tokens
    return min(evaluation.episodes, evaluation.finetune_episodes) if expensive else evaluation.episodes


def uneven_twin(evaluation: EvaluationSettings, adapt: AdaptSettings) -> EvaluationSettings | None:
    """A transductive head gains from balanced queries, which real use seldom has. So it is shown on uneven ones too."""
    if make_head(adapt).transductive and evaluation.balance == "balanced":
        return evaluation.replace({"balance": "dirichlet"})
    return None

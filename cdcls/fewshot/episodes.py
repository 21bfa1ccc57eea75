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


def uneven_evaluation(evaluation: EvaluationSettings, adapt: AdaptSettings) -> EvaluationSettings | None:
    """For a transductive head, the same evaluation with uneven queries: it gains from balance that real use lacks."""
    if make_head(adapt).transductive and evaluation.balance == "balanced":
        return evaluation.replace({"balance": "dirichlet"})
    return None

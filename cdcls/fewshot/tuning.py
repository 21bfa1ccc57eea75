"""Choosing features and head for one model: every combination is scored on features that are read once."""

from collections.abc import Mapping, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np

from cdcls.adapt import settings_in_effect
from cdcls.digests import digest
from cdcls.errors import InputError
from cdcls.fewshot.evaluation import Evaluator, accuracy
from cdcls.fewshot.targets import Pool
from cdcls.model.features import pieces_of
from cdcls.score import Accuracies, mean_accuracy
from cdcls.settings import EvaluationSettings, TrialSettings

Grid = Mapping[str, Sequence[Any]]  # dotted setting → its choices


class Combination(NamedTuple):
    chosen: dict[str, Any]
    settings: TrialSettings
    outcomes: dict[str, dict[int, np.ndarray]]  # target → shot → each query's

    @property
    def accuracies(self) -> Accuracies:
        return {name: {shot: accuracy(each) for shot, each in shots.items()} for name, shots in self.outcomes.items()}

    @property
    def score(self) -> float:
        return mean_accuracy(self.accuracies)


def combinations(settings: TrialSettings, grid: Grid, depth: int) -> list[Combination]:
    """The grid's distinct combinations, not yet scored, less those that read a CLS token before it has joined."""
    distinct: dict[str, Combination] = {}
    for values in product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        each = settings.replace(chosen)
        try:
            pieces = pieces_of(each.features, depth, each.cls.block)
        except InputError:
            continue
        effect = digest([pieces, each.features.crop, each.features.views, settings_in_effect(each.adapt)])
        distinct.setdefault(effect, Combination(chosen, each, {}))
    if not distinct:
        raise ValueError(
            f"cls.block is {settings.cls.block}, but the features read only the CLS token of earlier blocks. Add a "
            "later block to features.blocks, or add mean to features.parts."
        )
    return list(distinct.values())


def scored_combinations(
    evaluator: Evaluator, pools: Mapping[str, Pool], evaluation: EvaluationSettings, settings: TrialSettings, grid: Grid
) -> list[Combination]:
    """The grid's combinations with their outcomes, the best first. A tie goes to the earlier; an empty grid has one."""
    candidates = combinations(settings, grid, evaluator.encoder.module.architecture.depth)

    def order(candidate: Combination) -> tuple[str, ...]:
        features = candidate.settings.features
        return features.crop, features.views, str(features)

    for _, sharing_a_pass in groupby(sorted(candidates, key=order), key=lambda candidate: order(candidate)[:2]):
        group = list(sharing_a_pass)
        for name, pool in pools.items():
            if len(group) > 1:
                evaluator.embed(pool, [candidate.settings.features for candidate in group])
            for _, each, outcomes in group:
                outcomes[name] = evaluator.outcomes(pool, evaluation, each.adapt, each.features)
    return sorted(candidates, key=lambda candidate: -candidate.score)

"""Dividing a target into images that select and images that test."""

from dataclasses import dataclass, field

import numpy as np

from cdcls.data import Dataset
from cdcls.data.partition import halve, usable_classes
from cdcls.fewshot.episodes import Episodes, evaluation_episodes
from cdcls.settings import EvaluationSettings, Part, Role


@dataclass(eq=False)
class Pool:
    """The images of a dataset that episodes are drawn from."""

    dataset: Dataset
    rows: np.ndarray
    _episodes: dict[tuple[EvaluationSettings, int], Episodes] = field(default_factory=dict)

    @property
    def labels(self) -> np.ndarray:
        return self.dataset.labels[self.rows]

    @property
    def units(self) -> np.ndarray:
        return self.dataset.units[self.rows]

    def episodes(self, evaluation: EvaluationSettings, shot: int) -> Episodes:
        if (evaluation, shot) not in self._episodes:
            self._episodes[evaluation, shot] = evaluation_episodes(evaluation, shot, self.labels, self.units)
        return self._episodes[evaluation, shot]

    def thinned(self, per_class: int, seed: int) -> "Pool":
        """A fixed random subset with at most so many images of each class."""
        shuffled = np.random.default_rng(seed).permutation(self.rows)
        labels = self.dataset.labels[shuffled]
        rows = np.sort(np.concatenate([shuffled[labels == label][:per_class] for label in np.unique(labels)]))
        return self if len(rows) == len(self.rows) else Pool(self.dataset, rows)


@dataclass(eq=False)
class Target:
    dataset: Dataset
    role: Role
    pools: dict[Part, Pool]
    skipped_classes: list[str]


def split_target(dataset: Dataset, role: Role, evaluation: EvaluationSettings) -> Target:
    everything = np.arange(len(dataset))
    parts: dict[Part, np.ndarray]
    if role == "split":
        selects = halve(dataset.labels, dataset.units, evaluation.seed)
        parts = {"select": everything[selects], "test": everything[~selects]}
    elif role == "both":
        parts = {"select": everything, "test": everything}
    else:
        parts = {role: everything}
    usable = usable_classes(dataset, list(parts.values()), evaluation, halved=role == "split")
    pools = {part: Pool(dataset, rows[usable[dataset.labels[rows]]]) for part, rows in parts.items()}
    return Target(dataset, role, pools, [dataset.classes[label] for label in np.flatnonzero(~usable)])

"""Dividing a target into images that select and images that test."""

from collections.abc import Set
from dataclasses import dataclass, field

import numpy as np

from cdcls.data import Dataset
from cdcls.data.halving import halve, usable_classes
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
    moved: int = 0  # used images that select, where the seed alone would have made them test


def split_target(dataset: Dataset, role: Role, evaluation: EvaluationSettings, used: Set[str] = frozenset()) -> Target:
    """Divide a target by its role. `split` keeps the `used` images, which trained or chose the model, from its test."""
    everything, moved = np.arange(len(dataset)), 0
    parts: dict[Part, np.ndarray]
    if role == "split":
        selects = halve(dataset.labels, dataset.units, evaluation.seed)
        is_spent = np.array([digest in used for digest in dataset.digests])
        if (misplaced := is_spent & ~selects).any():
            selects = _halve_again(dataset, evaluation, is_spent, selects)
            moved = int((misplaced & selects).sum())
        parts = {"select": everything[selects], "test": everything[~selects]}
    elif role == "both":
        parts = {"select": everything, "test": everything}
    else:
        parts = {role: everything}
    usable = usable_classes(dataset, list(parts.values()), evaluation, halved=role == "split")
    pools = {part: Pool(dataset, rows[usable[dataset.labels[rows]]]) for part, rows in parts.items()}
    return Target(dataset, role, pools, [dataset.classes[label] for label in np.flatnonzero(~usable)], moved)


def _halve_again(dataset: Dataset, evaluation: EvaluationSettings, used: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """A split with the used images on the selection side, except in classes that would have too few left to test."""

    def fills_episodes(selects: np.ndarray) -> np.ndarray:
        counts = [np.bincount(dataset.labels[side], minlength=len(dataset.classes)) for side in (selects, ~selects)]
        return np.minimum(*counts) >= evaluation.images_per_class

    selects = halve(dataset.labels, dataset.units, evaluation.seed, used)
    pinned = used & fills_episodes(selects)[dataset.labels]
    selects = halve(dataset.labels, dataset.units, evaluation.seed, pinned)
    loses_a_class = (fills_episodes(plain) & ~fills_episodes(selects)).any()
    return plain if loses_a_class or not (pinned & ~plain).any() else selects

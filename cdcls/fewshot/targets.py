"""A target's selection and test images, and their episodes."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np

from cdcls.adapt import make_head
from cdcls.data import Dataset
from cdcls.data.dataset import joined_by
from cdcls.data.episodes import Episodes, sample_episodes, sample_format3_episodes, unbalanced
from cdcls.data.gate import halve, is_met, sampled, usable_classes
from cdcls.errors import InputError
from cdcls.settings import AdaptSettings, EvaluationSettings, Part, Role

# The episodes of an evaluation.


def evaluation_episodes(evaluation: EvaluationSettings, shot: int, labels: np.ndarray, units: np.ndarray) -> Episodes:
    groups = units if evaluation.disjoint_groups else None
    wanted = labels, evaluation.way, shot, evaluation.queries, evaluation.episodes, evaluation.seed
    if evaluation.disjoint_groups == "format 3":
        episodes = sample_format3_episodes(*wanted, units)
    else:
        episodes = sample_episodes(*wanted, groups)
    return unbalanced(episodes, labels, evaluation.seed, groups) if evaluation.balance == "dirichlet" else episodes


def uneven_evaluation(evaluation: EvaluationSettings, adapt: AdaptSettings) -> EvaluationSettings | None:
    """For a transductive head, the same evaluation with uneven queries: it gains from balance that real use lacks."""
    if make_head(adapt).transductive and evaluation.balance == "balanced":
        return evaluation.replace({"balance": "dirichlet"})
    return None


# Dividing a target into images that select and images that test.


@dataclass(eq=False)
class Pool:
    """The images of a dataset that episodes are drawn from."""

    dataset: Dataset
    rows: np.ndarray
    unlabelled: "Pool | None" = None  # where its images' neighbours come from; its units have the same ids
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
        if len(rows) == len(self.rows):
            return self
        thinned = Pool(self.dataset, rows)
        if self.unlabelled and self.unlabelled.dataset is self.dataset:
            thinned.unlabelled = thinned
        elif self.unlabelled:
            thinned.unlabelled = self.unlabelled.thinned(len(rows), seed)
        return thinned

    def for_rungs(self, per_class: int, evaluation: EvaluationSettings) -> "Pool":
        """The thinned pool, unless its groups are too few for the episodes."""
        if evaluation.disjoint_groups == "format 3":
            return self
        pool = self.thinned(max(per_class, evaluation.images_per_class), evaluation.seed)
        try:
            for shot in evaluation.shots:
                pool.episodes(evaluation, shot)
        except InputError:
            return self
        return pool


@dataclass(eq=False)
class Target:
    dataset: Dataset
    role: Role
    pools: dict[Part, Pool]
    skipped_classes: list[str]
    moved: int = 0  # images that the seed or the role would have put on a side which their groups may not be on
    unlabelled: Pool | None = None

    def use_unlabelled(self, images: Dataset | None) -> None:
        """Give it a pool of unlabelled images: these, or else its selection images, unless those also test."""
        if images:
            self.unlabelled = Pool(images, np.arange(len(images)))
        elif self.role in ("split", "select"):
            selection = self.pools["select"]
            rows = sampled(self.dataset, selection.rows)
            self.unlabelled = selection if len(rows) == len(selection.rows) else Pool(self.dataset, rows)
        for pool in self.pools.values():
            pool.unlabelled = self.unlabelled


def split_targets(
    targets: Mapping[str, tuple[Dataset, Role]],
    groups: Mapping[str, np.ndarray],
    evaluation: EvaluationSettings,
    met: Set[str],
) -> dict[str, Target]:
    """Divide targets so that each of their shared `groups` lies on one side, and none that was `met` tests."""
    selecting: set[int] = set()
    testing: set[int] = set()
    divided = {}
    for name, (dataset, role) in targets.items():
        selecting.update(groups[name] if role in ("select", "both") else groups[name][is_met(dataset, met)])
        testing.update(groups[name] if role == "test" else ())
    for name, (dataset, role) in sorted(targets.items()):
        own = replace(dataset, units=joined_by(groups[name].tolist()))
        spent, reserved = (np.isin(groups[name], list(side)) for side in (selecting, testing - selecting))
        try:
            divided[name] = target = split_target(own, role, evaluation, spent, reserved)
        except InputError as error:
            if role in ("select", "both") or not (spent.any() or reserved.any()):
                raise
            raise InputError(
                f"{error}\nOf the {len(own):,} images of {name}, {spent.sum():,} cannot test and {reserved.sum():,} "
                "cannot select, because another target has their groups, or the starting model or settings have met "
                "them. Add new images, or give this target another role."
            ) from None
        if role == "split":
            selecting.update(groups[name][target.pools["select"].rows])
            testing.update(groups[name][target.pools["test"].rows])
    return {name: divided[name] for name in targets}


def split_target(
    dataset: Dataset,
    role: Role,
    evaluation: EvaluationSettings,
    spent: np.ndarray | None = None,
    reserved: np.ndarray | None = None,
) -> Target:
    """Divide a target by its role. The masks are of whole units: `spent` ones cannot test, `reserved` ones must."""
    everything, nothing = np.arange(len(dataset)), np.zeros(len(dataset), bool)
    spent, reserved = (nothing if mask is None else mask for mask in (spent, reserved))
    parts: dict[Part, np.ndarray]
    moved = int(spent.sum()) if role == "test" else 0
    if role == "split":
        selects = halve(dataset.labels, dataset.units, evaluation.seed)
        if moved := int(np.where(selects, reserved, spent).sum()):
            selects = halve(dataset.labels, dataset.units, evaluation.seed, spent, reserved)
        parts = {"select": everything[selects], "test": everything[~selects]}
    elif role == "both":
        parts = {"select": everything, "test": everything}
    else:
        parts = {role: everything[~spent] if role == "test" else everything}
    usable = usable_classes(dataset, list(parts.values()), evaluation, halved=role == "split")
    pools = {part: Pool(dataset, rows[usable[dataset.labels[rows]]]) for part, rows in parts.items()}
    return Target(dataset, role, pools, [dataset.classes[label] for label in np.flatnonzero(~usable)], moved)

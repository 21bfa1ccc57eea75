"""Few-shot episodes, and their accuracies."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from cdcls.errors import InputError

# Drawing episodes. They depend on the seed and the labels alone, and fewer episodes are a prefix of more.


class Episodes(NamedTuple):
    support: np.ndarray  # (E, way, shot) positions in the labels that they were drawn from
    query: np.ndarray  # (E, way, queries); uneven queries fill the rows class after class

    def first(self, count: int) -> "Episodes":
        return Episodes(self.support[:count], self.query[:count])

    def answers(self, labels: np.ndarray) -> np.ndarray:
        """(E, way, queries): which of its episode's classes each query belongs to."""
        return (labels[self.query][..., None] == labels[self.support[:, None, None, :, 0]]).argmax(-1)


def sample_episodes(
    labels: np.ndarray, way: int, shot: int, queries: int, count: int, seed: int, groups: np.ndarray | None = None
) -> Episodes:
    """Draw episodes. With `groups`, one that has a group in both its support and its queries gets other queries."""
    rng = np.random.default_rng([seed, way, shot, queries])
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    per_class = shot + queries
    noise = rng.random((count, way, 2 + 2 * per_class))
    classes = _without_replacement(np.array(len(sizes)), noise[..., 0], noise[..., 1])
    picks = _without_replacement(sizes[classes], noise[..., 2 : 2 + per_class], noise[..., 2 + per_class :])
    images = order[starts[classes][..., None] + picks]
    if groups is not None:
        members, rng = np.split(order, starts[1:]), np.random.default_rng([seed, way, shot, queries, 1])
        apart = groups[images] + (groups.max() + 1) * np.arange(count)[:, None, None]  # from other episodes' groups
        for number in np.flatnonzero(np.isin(apart[..., shot:], apart[..., :shot]).any((1, 2))):
            own = [members[index] for index in classes[number]]
            episode = _with_queries(images[number, :, :shot], own, groups, queries, rng)
            images[number] = _disjoint_episode(members, groups, way, shot, queries, rng) if episode is None else episode
    return Episodes(images[..., :shot], images[..., shot:])


def sample_format3_episodes(
    labels: np.ndarray, way: int, shot: int, queries: int, count: int, seed: int, groups: np.ndarray
) -> Episodes:
    """Episodes with disjoint groups, as studies of formats 1 to 3 drew them."""
    rng = np.random.default_rng([seed, way, shot, queries])
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    images = np.stack([_disjoint_episode(members, groups, way, shot, queries, rng) for _ in range(count)])
    return Episodes(images[..., :shot], images[..., shot:])


def unbalanced(episodes: Episodes, labels: np.ndarray, seed: int, groups: np.ndarray | None = None) -> Episodes:
    """The same supports, with as many queries in shares from a Dirichlet(2), as far as each class's images last."""
    _, way, queries = episodes.query.shape
    rng, total = np.random.default_rng([seed, *episodes.support.shape[1:], queries, 2]), way * queries
    members = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
    groups = np.arange(len(labels)) if groups is None else groups
    drawn = []
    for support in episodes.support:
        taken = np.zeros(groups.max() + 1, bool)
        taken[groups[support]] = True
        free = [images[~taken[groups[images]]] for images in map(members.__getitem__, labels[support[:, 0]])]
        # Sainte-Laguë's rounding: a class's k-th query is due at (k − ½) / its share, and the earliest are taken.
        due = (np.arange(total) + 0.5) / rng.dirichlet([2] * way)[:, None]
        due[np.arange(total) >= np.array([len(images) for images in free])[:, None]] = np.inf
        counts = np.bincount(due.argsort(None)[:total] // total, minlength=way)
        drawn.append(np.concatenate([rng.choice(*each, replace=False) for each in zip(free, counts, strict=True)]))
    return Episodes(episodes.support, np.reshape(drawn, episodes.query.shape))


def _without_replacement(sizes: np.ndarray, choosing: np.ndarray, shuffling: np.ndarray) -> np.ndarray:
    """Floyd's algorithm in every row at once. Its cost does not grow with the size of the class."""
    wanted = choosing.shape[-1]
    picks = np.empty((wanted, *choosing.shape[:-1]), np.int32)
    for step in range(wanted):
        top = sizes - wanted + step
        pick = (choosing[..., step] * (top + 1)).astype(np.int32)
        picks[step] = np.where((picks[:step] == pick).any(0), top, pick)
    return np.take_along_axis(np.moveaxis(picks, 0, -1), shuffling.argsort(-1), axis=-1)


def _disjoint_episode(
    members: list[np.ndarray], groups: np.ndarray, way: int, shot: int, queries: int, rng: np.random.Generator
) -> np.ndarray:
    for _ in range(1000):
        classes = [members[index] for index in rng.choice(len(members), way, replace=False)]
        support = np.stack([rng.choice(images, shot, replace=False) for images in classes])
        if (episode := _with_queries(support, classes, groups, queries, rng)) is not None:
            return episode
    raise InputError(
        f"{shot} support images leave fewer than {queries} queries from other groups (patients, lesions, near "
        "copies). Use fewer shots or queries. --no-disjoint-groups (in a study, `evaluation.disjoint_groups: false`) "
        "lets a group be in both, which flatters the score."
    )


def _with_queries(
    support: np.ndarray, classes: list[np.ndarray], groups: np.ndarray, queries: int, rng: np.random.Generator
) -> np.ndarray | None:
    """(way, shot + queries): the support, and queries of other groups, if each class has enough."""
    taken = np.zeros(groups.max() + 1, bool)
    taken[groups[support]] = True
    free = [images[~taken[groups[images]]] for images in classes]
    if any(len(images) < queries for images in free):
        return None
    return np.hstack([support, np.stack([rng.choice(images, queries, replace=False) for images in free])])


# Accuracies: their mean over targets and shots, and how one is quoted.

Accuracies = dict[str, dict[int, float]]  # target → shot → percent


def mean_accuracy(accuracies: Accuracies) -> float:
    """The mean over targets and shots, which all count the same."""
    return fmean(value for shots in accuracies.values() for value in shots.values())


class Accuracy(BaseModel):
    """An accuracy on the test images, in percent, with its 95% interval."""

    target: str | None = None  # None for the mean over all
    shot: int | None = None  # the same
    accuracy: float
    low: float | None  # None where the images are of too few groups
    high: float | None


def accuracy_text(accuracy: float, low: float | None, high: float | None) -> str:
    """Such as "75.30% (71.9 to 78.7)". An accuracy from too few groups of images has no interval."""
    return f"{accuracy:.2f}%" if low is None else f"{accuracy:.2f}% ({low:.1f} to {high:.1f})"

"""Drawing episodes. They depend on the seed and the labels alone, and fewer episodes are a prefix of more."""

from typing import NamedTuple

import numpy as np

from cdcls.errors import InputError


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
    """Draw episodes. With `groups`, no group has images in both the support and the queries of an episode."""
    rng = np.random.default_rng([seed, way, shot, queries])
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    if groups is not None:
        members = np.split(order, starts[1:])
        images = np.stack([_disjoint_episode(members, groups, way, shot, queries, rng) for _ in range(count)])
    else:
        per_class = shot + queries
        noise = rng.random((count, way, 2 + 2 * per_class))
        classes = _without_replacement(np.array(len(sizes)), noise[..., 0], noise[..., 1])
        picks = _without_replacement(sizes[classes], noise[..., 2 : 2 + per_class], noise[..., 2 + per_class :])
        images = order[starts[classes][..., None] + picks]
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
        free = [images[~np.isin(groups[images], groups[support])] for images in classes]
        if all(len(images) >= queries for images in free):
            return np.hstack([support, np.stack([rng.choice(images, queries, replace=False) for images in free])])
    raise InputError(
        f"With disjoint_groups, {shot} support images leave fewer than {queries} queries from other groups. "
        "Use fewer shots or queries, or switch disjoint_groups off."
    )

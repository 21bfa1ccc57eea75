"""Dividing images into folds."""

import numpy as np
from scipy import sparse

FOLDS = 5


def assign_folds(labels: np.ndarray, units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N,) a fold for each image. A unit is never cut, and each class is spread as evenly as that allows."""
    units = np.unique(units, return_inverse=True)[1]
    shares = sparse.csr_array((1 / np.bincount(labels)[labels], (units, labels)))  # of each class, in each unit
    held = np.zeros((FOLDS, shares.shape[1]))
    fold_of = np.zeros(shares.shape[0], int)
    shuffled = rng.permutation(len(fold_of))
    # Units that hold much of a class go first, so that small ones can even out what they leave.
    for unit in shuffled[np.argsort(-shares.max(1).toarray()[shuffled], kind="stable")]:
        share = shares[unit].toarray()
        fold_of[unit] = fold = np.lexsort([held.sum(1), held @ share])[0]
        held[fold] += share
    return fold_of[units]


def to_choose_on(labels: np.ndarray, folds: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `most` images. Where thinning leaves more, because classes are many, it has only some classes."""
    kept = thinned(labels, folds, most, rng)
    if kept.sum() <= most:
        return kept
    classes = rng.permutation(labels.max() + 1)
    fitting = np.cumsum(np.bincount(labels[kept])[classes]) <= most
    return kept & np.isin(labels, classes[fitting])


def thinned(labels: np.ndarray, folds: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `most` images. The largest classes give way, and each keeps two images in every fold."""
    if len(labels) <= most:
        return np.ones(len(labels), bool)
    cells = labels * FOLDS + folds
    order = np.lexsort([rng.random(len(cells)), cells])
    rank = np.empty_like(order)  # of an image within its class and fold
    rank[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return rank < max(2, np.sort(rank)[most])

"""What held-out images tell: which classifier to take, its accuracy, its calibration, and what is familiar to it."""

import math
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor

from cdcls.adapt.linear import CentredSupport
from cdcls.fewshot.intervals import class_balance
from cdcls.fitting.candidates import HEADS_AND_PENALTIES, Candidate, Embedded, Pieces, batches
from cdcls.model.export import Familiarity, sketch
from cdcls.progress import progress

# Dividing images into folds.

FOLDS = 5


def assign_folds(labels: np.ndarray, units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N,) a fold for each image. A unit is never cut, and each class is spread as evenly as that allows."""
    units = np.unique(units, return_inverse=True)[1]
    shuffled, folds = rng.permutation(units.max() + 1)[units], np.zeros(len(labels), int)
    count = min(FOLDS, units.max() + 1, np.bincount(labels).max())
    with warnings.catch_warnings(action="ignore"):  # that a class has fewer images than there are folds
        for fold, (_, held_out) in enumerate(StratifiedGroupKFold(count).split(labels, labels, shuffled)):
            folds[held_out] = fold
    return folds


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


# From held-out logits to probabilities: one factor for all classes, so that no label changes.

_LOG_FACTORS = (-4, 9)


def calibration_factor(logits: np.ndarray, labels: np.ndarray) -> float:
    """The inverse temperature for these held-out logits.

    It minimises the cross-entropy, with classes weighted equally.

    N images without an error do not prove certainty. As in Platt's scaling, the targets are therefore softened by what
    one more image could have shown, which also keeps the factor finite.
    """
    weights, way = class_balance(labels), logits.shape[1]
    doubt = 1 / (1 / (weights @ weights) + 2)
    targets = np.where(labels[:, None] == np.arange(way), 1 - doubt, doubt / (way - 1)) * weights[:, None]

    def loss(log_factor: float) -> float:
        return -(targets * log_softmax(np.exp(log_factor) * logits, axis=1)).sum()

    return float(np.exp(minimize_scalar(loss, bounds=_LOG_FACTORS, options={"xatol": 1e-2}).x))


def calibrated_brier(logits: np.ndarray, labels: np.ndarray) -> float:
    """The Brier score after calibration. It has less noise than accuracy, and a wrong label costs it little."""
    errors = softmax(calibration_factor(logits, labels) * logits, axis=1)
    errors[np.arange(len(labels)), labels] -= 1
    return float(class_balance(labels) @ np.square(errors).sum(1))


# Choosing a classifier by cross-validation, and estimating the accuracy of that whole procedure.

MOST_TO_CHOOSE_ON = 600  # images: the cost of comparing candidates stops growing there
_MOST_TO_CALIBRATE_ON = 10_000


class Fitted(NamedTuple):
    candidate: Candidate
    weight: Tensor  # (W, P · D), calibrated
    bias: Tensor  # (W,)
    predicted: np.ndarray  # (N,) by classifiers that were chosen and fitted without the image's fold
    probabilities: np.ndarray  # (N, W) by the chosen candidate, fitted without the image's fold


class Chooser:
    """Cross-validation among some images. A fit without folds i and j serves the choices without either."""

    def __init__(self, images: Embedded, features: Sequence[Pieces], folds: np.ndarray, among: np.ndarray) -> None:
        classes, self.labels = np.unique(images.labels[among], return_inverse=True)
        self.targets, self.folds = torch.eye(len(classes))[self.labels], folds[among]
        self.coordinates = {pieces: images.coordinates(pieces, among) for pieces in features}
        self.held_out = cache(self._held_out)

    def choice(self, *without: int) -> Candidate:
        """The best candidate without some folds. The features are chosen first, and then the head and its penalty."""
        loss = cache(partial(self._loss, frozenset(without)))
        probed = min((Candidate(pieces, *HEADS_AND_PENALTIES[0]) for pieces in self.coordinates), key=loss)
        return min((Candidate(probed.pieces, *head) for head in HEADS_AND_PENALTIES), key=loss)

    def _loss(self, without: frozenset[int], candidate: Candidate) -> float:
        inner = sorted(set(self.folds.tolist()) - without)
        logits = np.concatenate([self.held_out(candidate, without | {fold})[fold] for fold in inner])
        return calibrated_brier(logits, np.concatenate([self.labels[self.folds == fold] for fold in inner]))

    def _held_out(self, candidate: Candidate, left_out: frozenset[int]) -> dict[int, np.ndarray]:
        x, train = self.coordinates[candidate.pieces], torch.from_numpy(~np.isin(self.folds, list(left_out)))
        head = candidate.fit(CentredSupport(x[:, train], self.targets[train], standardize=False))
        return {fold: head.logits(x[:, self.folds == fold])[0].numpy() for fold in left_out}


def cross_validate(images: Embedded, features: Sequence[Pieces], seed: int = 0) -> Fitted:
    labels, rng = images.labels, np.random.default_rng(seed)
    folds = assign_folds(labels, images.units, rng)
    numbers = np.unique(folds).tolist()
    with progress("Choosing the features and the head", len(numbers) + 1) as advance:
        chooser = Chooser(images, features, folds, to_choose_on(labels, folds, MOST_TO_CHOOSE_ON, rng))
        chosen, nested = chooser.choice(), {}
        advance(1)
        for fold in numbers:
            nested[fold] = chooser.choice(fold)
            advance(1)

    predicted, logits = np.empty_like(labels), np.empty((len(labels), labels.max() + 1), np.float32)
    with progress("Fitting", len(numbers) + 1) as advance:
        for fold in numbers:
            test, candidates = folds == fold, [chosen] if nested[fold] == chosen else [nested[fold], chosen]
            fits = zip(images.heads(candidates, ~test), candidates, strict=True)
            found = [images.logits(head, candidate.pieces, test) for head, candidate in fits]
            predicted[test], logits[test] = found[0].argmax(1), found[-1]
            advance(1)
        (head,) = images.heads([chosen], np.ones(len(labels), bool))

    some = thinned(labels, folds, _MOST_TO_CALIBRATE_ON, rng)
    factor = calibration_factor(logits[some].astype(float), labels[some])
    probabilities = torch.from_numpy(logits).mul_(factor).softmax(1).numpy()
    return Fitted(chosen, factor * head.weights[0], factor * head.bias[0, :, 0], predicted, probabilities)


def held_out_labels(images: Embedded, candidate: Candidate, seed: int) -> np.ndarray:
    """(N,) each image's label by one candidate, fitted without the image's fold."""
    folds = assign_folds(images.labels, images.units, np.random.default_rng(seed))
    predicted = np.empty_like(images.labels)
    for fold in np.unique(folds):
        (head,) = images.heads([candidate], folds != fold)
        predicted[folds == fold] = images.logits(head, candidate.pieces, folds == fold).argmax(1)
    return predicted


# Finding the distance to the nearest training image beyond which an image is unfamiliar.

FALSE_ALARMS = 0.05
MOST_REFERENCES = 10_000  # training images to compare with: this bounds the classifier's size and time


def fit_familiarity(images: Embedded, pieces: Pieces, seed: int) -> Familiarity:
    """Each image is held out with its unit, and measured against the rest. 5% of them lie beyond the threshold."""
    rng, count = np.random.default_rng(seed), len(images.labels)
    signs = torch.tensor(rng.choice([-1, 1], images.width(pieces)), dtype=torch.float32)
    kept = np.flatnonzero(thinned(images.labels, np.zeros(count, int), MOST_REFERENCES, rng))
    references = torch.cat([sketch(images.features(pieces, rows)[0], signs) for rows in batches(kept)])
    familiarity = Familiarity(signs, references, torch.zeros(1))

    nearest = []
    for rows in batches(rng.permutation(count)[:MOST_REFERENCES]):
        same_unit = torch.from_numpy(images.units[rows, None] == images.units[kept])
        distances = familiarity.distances(images.features(pieces, rows)[0])
        nearest.append(distances.masked_fill(same_unit, math.inf).amin(1))
    ordered = torch.cat(nearest).sort().values
    # A new image is one more draw, which is why the rank counts one more image.
    rank = min(math.ceil((1 - FALSE_ALARMS) * (len(ordered) + 1)), len(ordered))
    familiarity.threshold[0] = ordered[rank - 1]
    return familiarity

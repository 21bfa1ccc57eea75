"""Choosing a classifier by cross-validation, and estimating the accuracy of that whole procedure."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt.linear import CentredSupport
from cdcls.fitting.calibration import calibrated_brier, calibration_factor
from cdcls.fitting.candidates import HEADS_AND_PENALTIES, Candidate, Pieces
from cdcls.fitting.embedded import Embedded
from cdcls.fitting.folds import assign_folds, thinned, to_choose_on
from cdcls.progress import progress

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

"""Choosing a classifier by cross-validation, and estimating the accuracy of that whole procedure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from cdcls.adapt import make_head
from cdcls.adapt.linear import Centred, Linear
from cdcls.fitting.calibration import calibrated_brier, calibration_factor
from cdcls.fitting.folds import assign_folds, thinned
from cdcls.model.features import Piece
from cdcls.settings import TrialSettings

MOST_TO_CHOOSE_ON = 1000  # images: the cost of comparing all candidates stops growing there


class Candidate(NamedTuple):
    settings: TrialSettings
    pieces: tuple[Piece, ...]


class Fitted(NamedTuple):
    candidate: Candidate
    weight: Tensor  # (W, P · D), calibrated
    bias: Tensor  # (W,)
    predicted: np.ndarray  # (N,) by classifiers that were chosen and fitted without the image's fold
    probabilities: np.ndarray  # (N, W) by the chosen candidate, fitted without the image's fold


@dataclass(eq=False)
class Embedded:
    pieces: Mapping[Piece, Tensor]  # (N, D) each
    labels: np.ndarray
    units: np.ndarray

    def features(self, pieces: Sequence[Piece], mask: np.ndarray) -> Tensor:
        rows = torch.from_numpy(np.flatnonzero(mask)).to(self.pieces[pieces[0]].device)
        return torch.cat([self.pieces[piece].index_select(0, rows) for piece in pieces], dim=1)[None]

    def heads(self, candidates: Sequence[Candidate], train: np.ndarray) -> Iterator[Linear]:
        """Each candidate's head, fitted on a mask of the images. The candidates have to share their features."""
        support = self.features(candidates[0].pieces, train)
        targets = torch.eye(self.labels.max() + 1)[self.labels[train]].to(support)
        centred = Centred(support, targets, candidates[0].settings.adapt.standardize)
        for candidate in candidates:
            head = make_head(candidate.settings.adapt)
            assert isinstance(head, Linear)
            head.fit_centred(centred)
            yield head

    def logits(self, candidates: Sequence[Candidate], train: np.ndarray, test: np.ndarray) -> np.ndarray:
        """(candidates, test images, W)"""
        found: list[Tensor] = []
        for (pieces, _), sharing in groupby(candidates, lambda each: (each.pieces, each.settings.adapt.standardize)):
            query = self.features(pieces, test)
            found += [head.logits(query) for head in self.heads(list(sharing), train)]
        return torch.cat(found).cpu().numpy()


def cross_validate(images: Embedded, candidates: Sequence[Candidate], seed: int = 0) -> Fitted:
    """Nested, with the same folds inside and out. A fit without folds i and j thus serves the choices for both."""
    labels, rng = images.labels, np.random.default_rng(seed)
    folds = assign_folds(labels, images.units, rng)
    chooses, all_folds = thinned(labels, folds, MOST_TO_CHOOSE_ON, rng), set(folds.tolist())

    @cache
    def held_out(left_out: frozenset[int]) -> dict[int, np.ndarray]:
        test = chooses & np.isin(folds, list(left_out))
        logits = images.logits(candidates, chooses & ~test, test)
        return {fold: logits[:, folds[test] == fold] for fold in left_out}

    def choice(without: frozenset[int]) -> Candidate:
        inner = sorted(all_folds - without)
        logits = np.concatenate([held_out(without | {fold})[fold] for fold in inner], axis=1)
        truth = np.concatenate([labels[chooses & (folds == fold)] for fold in inner])
        return candidates[int(np.argmin([calibrated_brier(each, truth) for each in logits]))]

    chosen = choice(frozenset())
    predicted, logits = np.empty_like(labels), np.empty((len(labels), labels.max() + 1))
    for fold in all_folds:
        test = folds == fold
        nested, logits[test] = images.logits([choice(frozenset([fold])), chosen], ~test, test)
        predicted[test] = nested.argmax(1)

    (head,) = images.heads([chosen], np.ones(len(labels), bool))
    factor = calibration_factor(logits, labels)
    return Fitted(chosen, factor * head.weights[0], factor * head.bias[0, :, 0], predicted, softmax(factor * logits, 1))

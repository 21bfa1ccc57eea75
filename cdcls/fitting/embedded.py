"""A dataset that has been embedded once, and fitting candidates on some of its images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt.linear import CentredSupport, LinearHead
from cdcls.fitting.candidates import Candidate
from cdcls.model.features import Piece


@dataclass(eq=False)
class Embedded:
    pieces: Mapping[Piece, Tensor]  # (N, D) each, on the CPU
    labels: np.ndarray
    units: np.ndarray

    def width(self, pieces: Sequence[Piece]) -> int:
        return sum(self.pieces[piece].shape[1] for piece in pieces)

    def features(self, pieces: Sequence[Piece], rows: np.ndarray) -> Tensor:
        """(1, images, P · D), as a head takes them. `rows` are numbers or a mask."""
        return torch.cat([self.pieces[piece][rows] for piece in pieces], dim=1)[None]

    def targets(self, mask: np.ndarray) -> Tensor:
        return torch.eye(self.labels.max() + 1)[self.labels[mask]]

    def coordinates(self, pieces: Sequence[Piece], mask: np.ndarray) -> Tensor:
        """(1, images, images) on the CPU, with the distances of the standardised features. No label is used."""
        features = self.features(pieces, mask)
        gram = CentredSupport(features, features.new_ones(features.shape[1], 1), standardize=True).gram
        squares, axes = torch.linalg.eigh(gram.cpu().double())
        return (axes * squares.clamp_min(0).sqrt()).float()

    def heads(self, candidates: Sequence[Candidate], train: np.ndarray) -> Iterator[LinearHead]:
        for pieces, sharing in groupby(candidates, lambda candidate: candidate.pieces):
            support = self.features(pieces, train)
            centred = CentredSupport(support, self.targets(train).to(support.device), standardize=True)
            yield from (candidate.fit(centred) for candidate in sharing)

"""A dataset that has been embedded once, and fitting candidates on some of its images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt.large_support import MOST_FOR_GRAM, LargeSupport
from cdcls.adapt.linear import CentredSupport, LinearHead
from cdcls.fitting.candidates import Candidate, Pieces
from cdcls.model import Encoder
from cdcls.model.features import Piece
from cdcls.progress import progress

_BATCH = 500  # images whose features are put side by side at a time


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

    def coordinates(self, pieces: Sequence[Piece], mask: np.ndarray) -> Tensor:
        """(1, images, images), with the distances of the standardised features. No label is used."""
        features = self.features(pieces, mask)
        gram = CentredSupport(features, features.new_ones(features.shape[1], 1), standardize=True).gram
        squares, axes = torch.linalg.eigh(gram.double())
        return (axes * squares.clamp_min(0).sqrt()).float()

    def heads(self, candidates: Sequence[Candidate], train: np.ndarray) -> Iterator[LinearHead]:
        for pieces, sharing in groupby(candidates, lambda candidate: candidate.pieces):
            support = self._support(pieces, train)
            yield from (candidate.fit(support) for candidate in sharing)

    def logits(self, head: LinearHead, pieces: Sequence[Piece], mask: np.ndarray) -> np.ndarray:
        found = [head.logits(self.features(pieces, rows))[0] for rows in batches(np.flatnonzero(mask))]
        return torch.cat(found).numpy()

    def _support(self, pieces: Sequence[Piece], train: np.ndarray) -> CentredSupport | LargeSupport:
        labels, way = torch.from_numpy(self.labels), int(self.labels.max()) + 1
        if train.sum() > MOST_FOR_GRAM:
            columns = [self.pieces[piece] for piece in pieces]
            return LargeSupport(columns, labels, way, torch.from_numpy(train), standardize=True)
        return CentredSupport(self.features(pieces, train), torch.eye(way)[labels[train]], standardize=True)


def embed(encoder: Encoder, paths: Sequence[str], features: Iterable[Pieces]) -> dict[Piece, Tensor]:
    """All pieces of these features, on the CPU, from one pass over the images. No pixels are kept."""
    pieces = sorted({piece for each in features for piece in each})
    found, done = torch.empty(len(pieces), len(paths), encoder.module.architecture.width), 0
    with progress("Embedding", len(paths)) as advance:
        for batch in encoder.batches(paths):
            found[:, done : done + len(batch)] = encoder.pieces(batch, pieces, encoder.module.features.views).cpu()
            done += len(batch)
            advance(len(batch))
    return dict(zip(pieces, found, strict=True))


def batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BATCH, len(rows), _BATCH))

"""The classifiers that `cdcls fit` tries, and fitting them on images that are embedded once."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt import make_head
from cdcls.adapt.linear import MOST_FOR_GRAM, CentredSupport, LargeSupport, LinearHead
from cdcls.data import Dataset
from cdcls.errors import InputError
from cdcls.fewshot.evaluate_model import with_neighbours
from cdcls.model import ClsViT, Encoder
from cdcls.model.encoder import USUAL_NEIGHBOURS
from cdcls.model.features import Piece
from cdcls.model.neighbours import Neighbours
from cdcls.progress import progress
from cdcls.settings import AdaptSettings, FeatureSettings

log = logging.getLogger(__name__)


# The features and heads that `cdcls fit` tries. They are few, since each is one more chance to choose by luck.

Pieces: TypeAlias = tuple[Piece, ...]

HEADS_AND_PENALTIES = [("ridge", 0.3), ("ridge", 1), ("ridge", 3), ("ridge", 0.1), ("logistic", 0.3)]
_FEATURES: list[dict[str, Any]] = [
    *({"blocks": blocks, "parts": ["cls", "mean", "std"]} for blocks in ("all", "spread", "last4", "last")),
    {"blocks": "last", "parts": ["cls"]},
    {},  # the model's own
]


class Candidate(NamedTuple):
    pieces: Pieces
    method: str
    penalty: float

    @property
    def adapt(self) -> AdaptSettings:
        return AdaptSettings(method=self.method, penalty=self.penalty, standardize=True)

    def fit(self, support: CentredSupport | LargeSupport) -> LinearHead:
        head = make_head(self.adapt)
        assert isinstance(head, LinearHead)
        if isinstance(support, LargeSupport):
            head.fit_large(support)
        else:
            head.fit_centred(support)
        return head


def features_for(model: ClsViT, fixed: Mapping[str, Any]) -> dict[Pieces, FeatureSettings]:
    """The features to try. All have the model's crop and views, and the `fixed` blocks or parts."""
    choices = [model.features.replace({**choice, **fixed, "neighbours": 0}) for choice in _FEATURES]
    return {tuple(model.pieces_of(features)): features for features in choices}


# How much `cdcls fit` takes on. Within these limits it needs less than 8 GB of memory.

MOST_IMAGES = 200_000
MOST_CLASSES = 1000
MOST_FEATURE_BYTES = 3 * 10**9


def check_size(path: str, images: int, classes: int) -> None:
    if images > MOST_IMAGES:
        raise InputError(
            f"{path} has {images:,} images, and fit takes at most {MOST_IMAGES:,}. "
            "Take fewer of the largest classes with --max-per-class."
        )
    if classes > MOST_CLASSES:
        raise InputError(
            f"{path} has {classes:,} classes, and fit takes at most {MOST_CLASSES:,}. "
            "See with `cdcls data check` that the labels are read as you mean them, or leave some out with --exclude."
        )


def affordable(features: Mapping[Pieces, FeatureSettings], images: int, width: int) -> dict[Pieces, FeatureSettings]:
    """Those of the features that fit in memory together, the narrowest first in line. `width` is a piece's."""
    piece_bytes = 4 * width * images
    held: set[Piece] = set()
    for pieces in sorted(features, key=len):
        if len(held.union(pieces)) * piece_bytes <= MOST_FEATURE_BYTES:
            held.update(pieces)
    kept = {pieces: settings for pieces, settings in features.items() if held.issuperset(pieces)}
    limit = f"{MOST_FEATURE_BYTES / 1e9:g} GB"
    if not kept:
        raise InputError(
            f"The features of {images:,} images would take {min(map(len, features)) * piece_bytes / 1e9:.1f} GB, and "
            f"`cdcls fit` holds at most {limit} in memory. Choose smaller features, as with --blocks last --parts "
            "cls, or give fewer images."
        )
    if left_out := [str(settings.blocks) for pieces, settings in features.items() if pieces not in kept]:
        log.info(
            "Not trying --blocks %s, because the features would take more than %s of memory. To try them, give fewer "
            "images.",
            " or ".join(left_out),
            limit,
        )
    return kept


# A dataset that has been embedded once, and fitting candidates on some of its images.

_BATCH = 500  # images whose features are put side by side at a time


@dataclass(eq=False)
class Embedded:
    pieces: dict[Piece, Tensor]  # (N, D) each, on the CPU
    labels: np.ndarray
    units: np.ndarray

    def width(self, pieces: Sequence[Piece]) -> int:
        return sum(self.pieces[piece].shape[1] for piece in pieces)

    def features(self, pieces: Sequence[Piece], rows: np.ndarray) -> Tensor:
        """(1, images, P · D), as a head takes them. `rows` are numbers or a mask."""
        return torch.cat([self.pieces[piece][rows] for piece in pieces], dim=1)[None]

    def add_mixed(self, pieces: Pieces, neighbours: Neighbours) -> Pieces:
        """Add these features, mixed with their neighbours', as one more piece. Returns its name."""
        name, rows = Piece(len(self.pieces), "mixed"), batches(np.arange(len(self.labels)))
        self.pieces[name] = torch.cat([neighbours(self.features(pieces, batch)[0]) for batch in rows])
        return (name,)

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


def pools_to_try(
    encoder: Encoder, paths: Sequence[str], features: Collection[Pieces], unlabelled: Dataset | None, count: int | None
) -> dict[Pieces, Neighbours]:
    """A pool for each of the features that can have one: of the `unlabelled` images, or else the model's own."""
    if not unlabelled or count == 0:
        own = with_neighbours(encoder, paths, None, count).neighbours
        pieces = tuple(encoder.module.pieces_of(encoder.module.features))
        return {pieces: own.cpu()} if own and pieces in features else {}
    found, groups = embed(encoder, unlabelled.paths, features), torch.from_numpy(unlabelled.units)
    return {
        pieces: Neighbours.fit(torch.cat([found[piece] for piece in pieces], 1), groups, count or USUAL_NEIGHBOURS)
        for pieces in features
    }


def batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BATCH, len(rows), _BATCH))

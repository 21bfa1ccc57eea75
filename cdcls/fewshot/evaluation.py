"""Running episodes on a model: with its own features and head, or with each of a grid."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt import episode_count, make_head, settings_in_effect
from cdcls.data import evaluation_pixels
from cdcls.data.episodes import Accuracies, Episodes, mean_accuracy
from cdcls.errors import InputError
from cdcls.fewshot.targets import Pool
from cdcls.model import Encoder
from cdcls.model.features import Piece, pieces_of
from cdcls.model.neighbours import Neighbours
from cdcls.output_checks import check_shape, checked_logits
from cdcls.settings import VIEWS, AdaptSettings, EvaluationSettings, FeatureSettings, TrialSettings
from cdcls.storage import digest

# Gathering each episode's features from a pool's. Wide ones are projected to a few dimensions without loss.

SMALL_POOL = 4096  # images, for which a copy of the features and a table of all their products fit in memory


class PoolFeatures:
    """The concatenation of `pieces`, each (N, D). It is formed only for a small pool."""

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        self.pieces, self.device = pieces, pieces[0].device
        self._is_small = len(pieces[0]) <= SMALL_POOL
        self.width = sum(piece.shape[1] for piece in pieces)

    def of(self, rows: Tensor) -> Tensor:
        """(E, A) → (E, A, width)"""
        if self._is_small or len(self.pieces) == 1:
            return _gather(self._whole, rows)
        return torch.cat([_gather(piece, rows) for piece in self.pieces], dim=2)

    def numbers_per_image(self, shots: int) -> int:
        """How many numbers `coordinates` holds at once for each image of an episode with so many support images."""
        return 4 * shots if self._is_small else 4 * shots + self.pieces[0].shape[1]

    def coordinates(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Rows (E, S) and (E, Q) → (E, S, S + 1) and (E, Q, S + 1).

        S coordinates span the support, and the last is how far a query lies outside. That keeps every length, and
        every product with a support image, so wide features cost a geometric head no more than narrow ones.
        """
        shots = support.shape[1]
        among, across = self._products(support, torch.cat([support, query], 1)).split([shots, query.shape[1]], 2)
        # With a margin above the rounding errors, a support that has copies of an image can be factored too.
        margin = 4 * shots * torch.finfo(among.dtype).eps * self._squares[support].amax(1, keepdim=True)
        spanning = torch.linalg.cholesky_ex(among + torch.diag_embed(margin.expand(-1, shots))).L
        inside = torch.linalg.solve_triangular(spanning, across, upper=False).mT
        outside = (self._squares[query] - inside.square().sum(2)).clamp_min(0).sqrt()
        return F.pad(spanning, (0, 1)), torch.cat([inside, outside[..., None]], 2)

    @cached_property
    def _whole(self) -> Tensor:
        return torch.cat(list(self.pieces), dim=1) if len(self.pieces) > 1 else self.pieces[0]

    @cached_property
    def _squares(self) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(piece, dim=1) for piece in self.pieces]).square().sum(0)

    @cached_property
    def _table(self) -> Tensor:
        table = self._squares.new_zeros(len(self._squares), len(self._squares))
        for piece in self.pieces:
            table.addmm_(piece, piece.T)
        return table

    def _products(self, some: Tensor, others: Tensor) -> Tensor:
        """Rows (E, A) and (E, B) → (E, A, B)."""
        if self._is_small:
            return self._table[some[:, :, None], others[:, None]]
        products = self._squares.new_zeros(*some.shape, others.shape[1])
        for piece in self.pieces:
            products.baddbmm_(_gather(piece, some), _gather(piece, others).mT)
        return products


def _gather(piece: Tensor, rows: Tensor) -> Tensor:
    return piece.index_select(0, rows.flatten()).view(*rows.shape, -1)


# Running episodes, and keeping each query's outcome.


class Evaluator:
    """Evaluates one model whose weights no longer change. It keeps each pool's features for the next call."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.images = 0  # that have passed through the backbone
        self._pieces: dict[Pool, dict[Piece, Tensor]] = {}
        self._pieces_of = ("", "")  # crop and views
        self._latest: tuple[Pool, FeatureSettings, PoolFeatures] | None = None

    def outcomes(
        self, pool: Pool, evaluation: EvaluationSettings, adapt: AdaptSettings, features: FeatureSettings | None = None
    ) -> dict[int, np.ndarray]:
        """Per shot, whether each query was labelled rightly: (episodes, way, queries).

        `features` are the encoder's own unless they are given.
        """
        features, count = features or self.encoder.module.features, episode_count(evaluation, adapt)
        outcomes = {}
        for shot in evaluation.shots:
            episodes = pool.episodes(evaluation, shot).first(count)
            if make_head(adapt).trains_tokens:
                given = self._token_predictions(pool, episodes, adapt, features)
            else:
                given = predictions(self.features(pool, features), episodes, adapt)
            outcomes[shot] = given == episodes.answers(pool.labels)
        return outcomes

    def embed(self, pool: Pool, wanted: Sequence[FeatureSettings]) -> dict[Piece, Tensor]:
        """The pool's pieces. Those not yet kept are read in one pass, so all have to share their crop and views."""
        crop, views = wanted[0].crop, wanted[0].views
        if self._pieces_of != (crop, views):
            self._pieces, self._pieces_of, self._latest = {}, (crop, views), None
        kept = self._pieces.setdefault(pool, {})
        if missing := sorted({piece for each in wanted for piece in self.encoder.module.pieces_of(each)} - kept.keys()):
            pixels = evaluation_pixels(pool.dataset, self.encoder.image_size, crop)
            kept.update(zip(missing, self.encoder.pieces(pixels, missing, views, pool.rows), strict=True))
            self.images += len(pool.rows) * VIEWS[views]
        mixed = [each for each in wanted if each.neighbours]
        if mixed and pool.unlabelled and pool.unlabelled is not pool:
            self.embed(pool.unlabelled, mixed)
        return kept

    def features(self, pool: Pool, features: FeatureSettings) -> PoolFeatures:
        if self._latest is None or self._latest[:2] != (pool, features):
            pieces = self._pieces_in(pool, features)
            if features.neighbours and pool.unlabelled:
                groups = torch.from_numpy(pool.units).to(pieces[0].device)
                pieces = [self.neighbours(pool.unlabelled, features)(torch.cat(pieces, 1), groups)]
            elif features.neighbours:
                pieces = [self.encoder.mixed(torch.cat(pieces, 1))]
            self._latest = pool, features, PoolFeatures(pieces)
        return self._latest[2]

    def neighbours(self, unlabelled: Pool, features: FeatureSettings) -> Neighbours:
        embedded = torch.cat(self._pieces_in(unlabelled, features), 1)
        return Neighbours.fit(embedded, torch.from_numpy(unlabelled.units), features.neighbours)

    def _pieces_in(self, pool: Pool, features: FeatureSettings) -> list[Tensor]:
        kept = self.embed(pool, [features])
        return [kept[piece] for piece in self.encoder.module.pieces_of(features)]

    def _token_predictions(
        self, pool: Pool, episodes: Episodes, adapt: AdaptSettings, features: FeatureSettings
    ) -> np.ndarray:
        refuse_neighbours_with_tokens(features, adapt)
        encoder, (_, way, shot), views = self.encoder.reading(features), episodes.support.shape, VIEWS[features.views]
        pixels = evaluation_pixels(pool.dataset, encoder.image_size, features.crop)
        targets, width = _targets(way, shot, encoder.module.device), encoder.module.architecture.width
        given = []
        for support, query in _batches(episodes, max(1, encoder.module.images_per_pass // (way * shot * views))):
            head = make_head(adapt)
            tokens = head.fit_tokens(encoder, pixels[pool.rows[support.ravel()]], targets)
            if tokens is None:
                queries = self.features(pool, features).of(torch.from_numpy(query).to(targets.device))
            else:
                check_shape(f"adapt.method {adapt.method}: fit_tokens", tokens, (len(query), width))
                tokens = tokens.repeat_interleave(query.shape[1], dim=0)
                queries = encoder.features(pixels, pool.rows[query.ravel()], tokens).view(*query.shape, -1)
                self.images += views * query.size
            self.images += views * (support.size * adapt.steps + head.support.shape[:2].numel())
            given.append(checked_logits(head, queries, way, adapt.method).argmax(-1))
        return torch.cat(given).cpu().numpy().reshape(episodes.query.shape)


def refuse_neighbours_with_tokens(features: FeatureSettings, adapt: AdaptSettings) -> None:
    if features.neighbours and make_head(adapt).trains_tokens:
        raise InputError(
            f"The head {adapt.method} trains a token, which would change the features of the unlabelled images too. "
            "Use --cls fix or --neighbours 0 (in a study, `adapt.cls` or `features.neighbours`)."
        )


def predictions(features: PoolFeatures, episodes: Episodes, adapt: AdaptSettings) -> np.ndarray:
    """(episodes, way, queries): the class that each query is given."""
    _, way, shot = episodes.support.shape
    targets = _targets(way, shot, features.device)
    compact = len(features.pieces) > 1 and make_head(adapt).geometric
    per_image = features.numbers_per_image(way * shot) if compact else features.width
    numbers = way * (shot + episodes.query.shape[2]) * per_image
    budget = 2**21 if features.device.type == "cpu" else 2**26  # on a CPU, a batch should stay in the cache
    given = []
    for batch in _batches(episodes, max(1, budget // numbers)):
        rows = [torch.from_numpy(each).to(features.device) for each in batch]
        support, query = features.coordinates(*rows) if compact else map(features.of, rows)
        head = make_head(adapt)
        head.fit(support, targets)
        given.append(checked_logits(head, query, way, adapt.method).argmax(-1))
    return torch.cat(given).cpu().numpy().reshape(episodes.query.shape)


def accuracy(outcomes: np.ndarray) -> float:
    return 100 * float(outcomes.mean())


def _targets(way: int, shot: int, device: torch.device) -> Tensor:
    return torch.eye(way, device=device).repeat_interleave(shot, dim=0)


def _batches(episodes: Episodes, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    support, query = (rows.reshape(len(rows), -1) for rows in episodes)
    for start in range(0, len(support), size):
        yield support[start : start + size], query[start : start + size]


# Choosing features and head for one model: every combination is scored on features that are read once.

Grid = Mapping[str, Sequence[Any]]  # dotted setting → its choices


class Combination(NamedTuple):
    chosen: dict[str, Any]
    settings: TrialSettings
    outcomes: dict[str, dict[int, np.ndarray]]  # target → shot → each query's

    @property
    def accuracies(self) -> Accuracies:
        return {name: {shot: accuracy(each) for shot, each in shots.items()} for name, shots in self.outcomes.items()}

    @property
    def score(self) -> float:
        return mean_accuracy(self.accuracies)

    def score_on(self, target: str) -> float:
        return mean_accuracy({target: self.accuracies[target]})


def combinations(settings: TrialSettings, grid: Grid, depth: int) -> list[Combination]:
    """The grid's distinct combinations, not yet scored, less those that read a CLS token before it has joined."""
    distinct: dict[str, Combination] = {}
    for values in product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        each = settings.replace(chosen)
        try:
            pieces = pieces_of(each.features, depth, each.cls.block)
        except InputError:
            continue
        features = each.features.model_dump(exclude={"blocks", "parts"})
        effect = digest([pieces, features, settings_in_effect(each.adapt)])
        distinct.setdefault(effect, Combination(chosen, each, {}))
    if not distinct:
        raise ValueError(
            f"cls.block is {settings.cls.block}, but the features read only the CLS token of earlier blocks. Add a "
            "later block to features.blocks, or add mean to features.parts."
        )
    return list(distinct.values())


def scored_combinations(
    evaluator: Evaluator, pools: Mapping[str, Pool], evaluation: EvaluationSettings, settings: TrialSettings, grid: Grid
) -> list[Combination]:
    """The grid's combinations with their outcomes, the best first. A tie goes to the earlier; an empty grid has one."""
    candidates = combinations(settings, grid, evaluator.encoder.module.architecture.depth)

    def order(candidate: Combination) -> tuple[str, ...]:
        features = candidate.settings.features
        return features.crop, features.views, str(features)

    for _, sharing_a_pass in groupby(sorted(candidates, key=order), key=lambda candidate: order(candidate)[:2]):
        group = list(sharing_a_pass)
        for name, pool in pools.items():
            if len(group) > 1:
                evaluator.embed(pool, [candidate.settings.features for candidate in group])
            for _, each, outcomes in group:
                outcomes[name] = evaluator.outcomes(pool, evaluation, each.adapt, each.features)
    return sorted(candidates, key=lambda candidate: -candidate.score)

"""Running episodes, and keeping each query's outcome."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt import episode_count, make_head
from cdcls.adapt.checked import checked_logits
from cdcls.data import evaluation_pixels
from cdcls.data.episodes import Episodes
from cdcls.fewshot.pool_features import PoolFeatures
from cdcls.fewshot.targets import Pool
from cdcls.model import Encoder
from cdcls.model.features import Piece
from cdcls.output_checks import check_shape
from cdcls.settings import VIEWS, AdaptSettings, EvaluationSettings, FeatureSettings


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
        return kept

    def features(self, pool: Pool, features: FeatureSettings) -> PoolFeatures:
        if self._latest is None or self._latest[:2] != (pool, features):
            kept = self.embed(pool, [features])
            pieces = [kept[piece] for piece in self.encoder.module.pieces_of(features)]
            self._latest = pool, features, PoolFeatures(pieces)
        return self._latest[2]

    def _token_predictions(
        self, pool: Pool, episodes: Episodes, adapt: AdaptSettings, features: FeatureSettings
    ) -> np.ndarray:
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


def episode_interval(*outcomes: np.ndarray) -> float:
    """Half-width of the customary 95% interval of the mean accuracy. It covers the sampler, not the images."""
    variances = [(100 * each.mean((1, 2))).var(ddof=1) / len(each) for each in outcomes]
    return 1.96 * math.sqrt(sum(variances)) / len(outcomes)


def _targets(way: int, shot: int, device: torch.device) -> Tensor:
    return torch.eye(way, device=device).repeat_interleave(shot, dim=0)


def _batches(episodes: Episodes, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    support, query = (rows.reshape(len(rows), -1) for rows in episodes)
    for start in range(0, len(support), size):
        yield support[start : start + size], query[start : start + size]

"""Running episodes, and keeping each query's outcome."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cdcls.adapt import make_head
from cdcls.data import evaluation_pixels
from cdcls.data.episodes import Episodes
from cdcls.fewshot.episodes import episode_count
from cdcls.fewshot.splits import Pool
from cdcls.model import Encoder
from cdcls.settings import AdaptSettings, EvaluationSettings


class Evaluator:
    """Evaluates one model whose weights no longer change. It embeds each pool once."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.images = 0  # that have passed through the backbone
        self._features: dict[Pool, Tensor] = {}

    def outcomes(self, pool: Pool, evaluation: EvaluationSettings, adapt: AdaptSettings) -> dict[int, np.ndarray]:
        """Per shot, whether each query was labelled rightly: (episodes, way, queries)."""
        count = episode_count(evaluation, adapt)
        episodes = {shot: pool.episodes(evaluation, shot).first(count) for shot in evaluation.shots}
        if make_head(adapt).trains_tokens:
            return {shot: self._token_outcomes(pool, drawn, adapt) for shot, drawn in episodes.items()}
        return {shot: feature_outcomes(self.features(pool), drawn, adapt) for shot, drawn in episodes.items()}

    def features(self, pool: Pool) -> Tensor:
        if pool not in self._features:
            pixels = evaluation_pixels(pool.dataset, self.encoder.image_size)
            self._features[pool] = self.encoder.features(pixels, pool.rows)
            self.images += len(pool.rows)
        return self._features[pool]

    def _token_outcomes(self, pool: Pool, episodes: Episodes, adapt: AdaptSettings) -> np.ndarray:
        encoder, (_, way, shot) = self.encoder, episodes.support.shape
        pixels = evaluation_pixels(pool.dataset, encoder.image_size)
        targets = _targets(way, shot, encoder.module.device)
        answers = []
        for support, query in _batches(episodes, max(1, encoder.module.images_per_pass // (way * shot))):
            head = make_head(adapt)
            tokens = head.fit_tokens(encoder, pixels[pool.rows[support.ravel()]], targets)
            if tokens is None:
                features = self.features(pool)[torch.from_numpy(query)]
            else:
                tokens = tokens.repeat_interleave(query.shape[1], dim=0)
                features = encoder.features(pixels, pool.rows[query.ravel()], tokens).view(*query.shape, -1)
                self.images += query.size
            self.images += support.size * adapt.steps + head.support.shape[:2].numel()
            answers.append(head.logits(features).argmax(-1))
        return _graded(answers, way)


def feature_outcomes(features: Tensor, episodes: Episodes, adapt: AdaptSettings) -> np.ndarray:
    _, way, shot = episodes.support.shape
    targets = _targets(way, shot, features.device)
    numbers = way * (shot + episodes.query.shape[2]) * features.shape[1]
    budget = 2**21 if features.device.type == "cpu" else 2**26  # on a CPU, a batch should stay in the cache

    def gathered(rows: np.ndarray) -> Tensor:
        return features.index_select(0, torch.from_numpy(rows.ravel()).to(features.device)).view(*rows.shape, -1)

    answers = []
    for support, query in _batches(episodes, max(1, budget // numbers)):
        head = make_head(adapt)
        head.fit(gathered(support), targets)
        answers.append(head.logits(gathered(query)).argmax(-1))
    return _graded(answers, way)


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


def _graded(answers: list[Tensor], way: int) -> np.ndarray:
    given = torch.cat(answers).cpu().numpy()
    return given.reshape(len(given), way, -1) == np.arange(way)[:, None]

"""The base class of heads, and building the head that `adapt.*` names. Importing this does not import PyTorch."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from functools import cache
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError
from cdcls.plugins import import_named
from cdcls.settings import HEADS, AdaptSettings, EvaluationSettings

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from cdcls.model import Encoder

_signature = cache(inspect.signature)  # a head is made for every batch of episodes


class Head(ABC):
    """The classifiers of a batch of E episodes. A new one is made for each batch.

    Its constructor gets `adapt.options`, and those `adapt.*` settings that it names. The others have no effect on it.
    """

    transductive = False
    """Whether a query's label depends on the other queries."""
    geometric = False
    """Whether it depends only on the features' lengths and their products with the support's. It may then be given
    fewer dimensions that keep those."""

    def fit(self, support: Tensor, targets: Tensor) -> None:
        """Fit on the features `support` (E, S, D). All episodes share `targets`, their one-hot classes (S, W)."""
        self.support, self.targets = support, targets

    @abstractmethod
    def logits(self, query: Tensor) -> Tensor:
        """The logits (E, Q, W) of the queries' features (E, Q, D)."""

    @property
    def trains_tokens(self) -> bool:
        """Whether `fit_tokens` is called in place of `fit`. It runs the backbone, which makes an episode expensive."""
        return False

    def fit_tokens(self, encoder: Encoder, pixels: np.ndarray, targets: Tensor) -> Tensor | None:
        """Fit on support images (E · S, size, size, 3).

        Returns each episode's CLS token (E, D) to embed its queries with, or None for the model's own.
        """
        self.fit(encoder.features(pixels).unflatten(0, (-1, len(targets))), targets)
        return None

    def inert(self) -> set[str]:
        """The names of its settings that have no effect, given the others."""
        return set()


def make_head(adapt: AdaptSettings) -> Head:
    kind, arguments = _class_and_arguments(adapt)
    try:
        return kind(**arguments)
    except (Exception, SystemExit) as error:  # a user's constructor
        raise InputError(
            f"adapt.method: {adapt.method} cannot be made with {arguments} ({type(error).__name__}: {error}). Fix its "
            "constructor, or correct adapt.options."
        ) from None


def episode_count(evaluation: EvaluationSettings, adapt: AdaptSettings) -> int:
    """The number of episodes that a head is scored on: fewer if it trains a token, which is slow."""
    if make_head(adapt).trains_tokens:
        return min(evaluation.episodes, evaluation.finetune_episodes)
    return evaluation.episodes


def settings_in_effect(adapt: AdaptSettings) -> dict[str, Any]:
    inert, (_, arguments) = make_head(adapt).inert(), _class_and_arguments(adapt)
    return {"method": adapt.method} | {name: value for name, value in arguments.items() if name not in inert}


def _class_and_arguments(adapt: AdaptSettings) -> tuple[type[Head], dict[str, Any]]:
    kind = import_named(HEADS.get(adapt.method, adapt.method), "adapt.method", Head)
    named = {name: value for name, value in adapt if name in _signature(kind).parameters}
    return kind, named if adapt.method in HEADS else named | adapt.options

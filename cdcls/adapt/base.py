"""What a head is, and making the one that the settings name."""

import inspect
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from cdcls.errors import InputError
from cdcls.model import Encoder
from cdcls.plugins import import_named
from cdcls.returns import check_finite, check_shape
from cdcls.settings import HEADS, AdaptSettings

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
        """`support` (E, S, D) are features. All episodes share `targets`, their one-hot classes (S, W)."""
        self.support, self.targets = support, targets

    @abstractmethod
    def logits(self, query: Tensor) -> Tensor:
        """(E, Q, D) → (E, Q, W)"""

    @property
    def trains_tokens(self) -> bool:
        """If so, `fit_tokens` is called in place of `fit`. It runs the backbone, which makes an episode expensive."""
        return False

    def fit_tokens(self, encoder: Encoder, pixels: np.ndarray, targets: Tensor) -> Tensor | None:
        """Fit on support images (E · S, size, size, 3).

        Returns each episode's CLS token (E, D) to embed its queries with, or None for the model's own.
        """
        self.fit(encoder.features(pixels).unflatten(0, (-1, len(targets))), targets)
        return None

    def inert(self) -> set[str]:
        """Those of its settings that have no effect, given the others."""
        return set()


def make_head(adapt: AdaptSettings) -> Head:
    kind, arguments = _class_and_arguments(adapt)
    try:
        return kind(**arguments)
    except (Exception, SystemExit) as error:  # a user's constructor
        raise InputError(
            f"adapt.method: {adapt.method} cannot be made with {arguments} ({type(error).__name__}: {error}). "
            "Mend it, or adapt.options."
        ) from None


def checked_logits(head: Head, query: Tensor, way: int, method: str) -> Tensor:
    """`head.logits`, unless they would give arbitrary labels. A class may be ruled out with minus infinity."""
    culprit, logits = f"adapt.method {method}: logits", head.logits(query)
    check_shape(culprit, logits, (*query.shape[:2], way))
    check_finite(culprit, logits.amax(-1))
    return logits


def settings_in_effect(adapt: AdaptSettings) -> dict[str, Any]:
    inert, (_, arguments) = make_head(adapt).inert(), _class_and_arguments(adapt)
    return {"method": adapt.method} | {name: value for name, value in arguments.items() if name not in inert}


def _class_and_arguments(adapt: AdaptSettings) -> tuple[type[Head], dict[str, Any]]:
    kind = import_named(HEADS.get(adapt.method, adapt.method), "adapt.method", Head)
    named = {name: value for name, value in adapt if name in _signature(kind).parameters}
    return kind, named if adapt.method in HEADS else named | adapt.options

"""What a head is, and making the one that the settings name."""

import inspect
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from cdcls.errors import InputError
from cdcls.model import Encoder
from cdcls.plugins import check_call, import_named
from cdcls.settings import HEADS, AdaptSettings

_signature = cache(inspect.signature)  # a head is made for every batch of episodes


class Head:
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

    def logits(self, query: Tensor) -> Tensor:
        """(E, Q, D) → (E, Q, W)"""
        raise InputError(f"{type(self).__name__} has no method `logits`. Give it one.")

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
    except TypeError:
        check_call(kind, "adapt.options", **arguments)
        raise


def settings_in_effect(adapt: AdaptSettings) -> dict[str, Any]:
    inert, (_, arguments) = make_head(adapt).inert(), _class_and_arguments(adapt)
    return {"method": adapt.method} | {name: value for name, value in arguments.items() if name not in inert}


def _class_and_arguments(adapt: AdaptSettings) -> tuple[type[Head], dict[str, Any]]:
    kind = import_named(HEADS.get(adapt.method, adapt.method), "adapt.method", Head)
    named = {name: value for name, value in adapt if name in _signature(kind).parameters}
    return kind, named if adapt.method in HEADS else named | adapt.options

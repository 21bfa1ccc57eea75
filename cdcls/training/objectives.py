"""The terms of the loss."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.errors import InputError
from cdcls.settings import LossSettings


@dataclass(frozen=True)
class Step:
    """What a loss term of your own is given at each training step. Gradients flow through all of it."""

    features: Tensor
    """(B, D) the final CLS outputs."""
    labels: Tensor
    """(B,) the images' source classes."""
    cls_token: Tensor
    """(D,)"""
    domain_tokens: Tensor
    """(K, D); K is 0 without domain tokens."""
    domains: Tensor | None
    """(B,) the row of `domain_tokens` that each image was given."""
    epoch: int
    """Counted from 1."""


def prototypical_loss(features: Tensor, way: int, shot: int) -> Tensor:
    """`features` are one episode's, class after class, with each class's support first."""
    by_class = features.view(way, -1, features.shape[-1])
    prototypes, queries = by_class[:, :shot].mean(1), by_class[:, shot:]
    logits = -(queries.flatten(0, 1)[:, None] - prototypes).square().sum(-1)
    answers = torch.arange(len(logits), device=features.device) // queries.shape[1]
    return F.cross_entropy(logits, answers)


def import_term(name: str, term: LossSettings) -> Callable[[Step], Tensor]:
    module, _, attribute = term.function.partition(":")
    try:
        function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
        inspect.signature(function).bind(None, **term.options)
    except Exception as error:  # importing runs the user's module
        raise InputError(
            f"losses.{name}.function: {term.function} cannot be called with a step and the options "
            f"{term.options} ({type(error).__name__}: {error}). Put its module beside the study file or install it."
        ) from None
    return partial(function, **term.options)

"""The logits of episodic (ProtoNet) training."""

import torch
from torch import Tensor


def episode_logits(features: Tensor, way: int, shot: int) -> tuple[Tensor, Tensor]:
    """The queries' logits and classes. `features` are one episode's, class after class, each class's support first."""
    by_class = features.view(way, -1, features.shape[-1])
    prototypes, queries = by_class[:, :shot].mean(1), by_class[:, shot:]
    logits = -(queries.flatten(0, 1)[:, None] - prototypes).square().sum(-1)
    return logits, torch.arange(len(logits), device=features.device) // queries.shape[1]

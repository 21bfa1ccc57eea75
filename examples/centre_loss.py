"""A loss term of your own: pull each image's feature toward the mean of its class in the batch."""

import torch
from torch.nn import functional as F

from cdcls import Step


def centre_loss(step: Step, margin: float = 0.0) -> torch.Tensor:
    """The mean cosine distance to the class centre, where it exceeds `margin`."""
    features = F.normalize(step.features, dim=-1)
    same_class = (step.labels[:, None] == step.labels).float()
    centres = F.normalize(same_class @ features, dim=-1)
    return (1 - (features * centres).sum(-1) - margin).relu().mean()

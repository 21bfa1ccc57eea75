"""Distillation: keep each image's features close to those that the pretrained model gives it."""

import torch
from torch.nn import functional as F

import cdcls


class Distillation(cdcls.Method):
    per_image = replayable = True

    def __init__(self, weight: float = 1.0):
        super().__init__()
        self.weight = weight

    def setup(self, setup: cdcls.Setup) -> None:
        self.teacher = setup.pretrained

    def loss(self, step: cdcls.Step) -> torch.Tensor:
        similarity = F.cosine_similarity(step.features, self.teacher(step.images))
        return self.weight * (1 - similarity).mean()

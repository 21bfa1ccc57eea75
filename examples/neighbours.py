"""A head of your own: the support images vote, each by its similarity to the query."""

import torch
from torch.nn import functional as F

import cdcls


class SoftNeighbours(cdcls.Head):
    def __init__(self, sharpness: float = 20.0):
        self.sharpness = sharpness

    def fit(self, support: torch.Tensor, targets: torch.Tensor) -> None:
        self.support = F.normalize(support, dim=-1)  # (episodes, support images, features)
        self.votes = targets / targets.sum(0)  # (support images, classes); every class has one vote in all

    def logits(self, query: torch.Tensor) -> torch.Tensor:
        cosines = F.normalize(query, dim=-1) @ self.support.mT
        return ((self.sharpness * cosines).softmax(-1) @ self.votes).log()

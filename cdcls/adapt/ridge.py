"""Ridge regression on one-hot classes: one S × S solve an episode, however wide the features are."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.linear import LinearHead


class Ridge(LinearHead):
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        system = gram + torch.diag_embed(penalty[:, 0] / weights)
        centred = targets - 1 / targets.shape[1]
        return torch.linalg.solve_ex(system, centred.expand(len(gram), -1, -1)).result

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        way = logits.shape[1]
        return (logits - F.one_hot(labels, way) + 1 / way).square().sum(1) / 2

    def curvature(self, way: int) -> float:
        return 1

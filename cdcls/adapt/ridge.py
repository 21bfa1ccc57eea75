"""Ridge regression on one-hot classes: one S × S solve an episode, however wide the features are."""

import torch
from torch import Tensor

from cdcls.adapt.linear import LinearHead


class Ridge(LinearHead):
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        system = gram + torch.diag_embed(penalty[:, 0] / weights)
        centred = targets - 1 / targets.shape[1]
        return torch.linalg.solve_ex(system, centred.expand(len(gram), -1, -1)).result

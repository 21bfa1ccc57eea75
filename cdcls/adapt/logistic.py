"""Multinomial logistic regression: it minimises Σ weight · cross-entropy + penalty · ‖classifier‖² / 2."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.linear import LinearHead

_DECADES = 4  # by which the error falls at least


class Logistic(LinearHead):
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        """Nesterov's method, for as many steps as the worst support would need, so that no episode waits on another.

        It works on (E, W, S), because a softmax over a short last axis is slow.
        """
        weighted = gram * weights.outer(weights).sqrt()
        curvature = torch.linalg.matrix_norm(weighted, keepdim=True) / 2 + penalty  # at most
        root = (curvature / penalty).sqrt()  # of the condition number
        momentum = (root - 1) / (root + 1)
        worst_root = math.sqrt(len(targets) / 2 / self.penalty + 1)

        mix = ahead = gram.new_zeros(len(gram), *targets.T.shape)
        for _ in range(math.ceil(_DECADES * math.log(10) * worst_root)):
            gradient = ((ahead @ gram).softmax(1) - targets.T) * weights + penalty * ahead
            mix, before = ahead - gradient / curvature, mix
            ahead = mix + momentum * (mix - before)
        return mix.mT

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def curvature(self, way: int) -> float:
        return 0.1 / way  # 1 / way at the start, and less once most images are labelled surely

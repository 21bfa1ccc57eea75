"""What ridge and logistic regression share: a penalised linear classifier on the centred support."""

from abc import ABC, abstractmethod

from torch import Tensor

from cdcls.adapt.base import Head


class Linear(Head, ABC):
    """Every class weighs the same, also in the centre. The penalty is relative to the support's variance."""

    geometric = True

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def fit(self, support: Tensor, targets: Tensor) -> None:
        shots, way = targets.shape
        weights = targets @ (shots / way / targets.sum(0))  # (S,), of mean 1
        self.centre = (weights / shots @ support)[:, None]
        x = support - self.centre
        gram = x @ x.mT
        variance = (gram.diagonal(dim1=1, dim2=2) @ weights / shots).clamp_min(1e-12)
        self.weights = x.mT @ self.coefficients(gram, targets, weights, self.penalty * variance[:, None, None])

    def logits(self, query: Tensor) -> Tensor:
        return (query - self.centre) @ self.weights

    @abstractmethod
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        """(E, S, W): the classifier as a combination of the centred support. `penalty` is (E, 1, 1)."""

"""What ridge and logistic regression share: a penalised linear classifier on the centred support."""

from abc import abstractmethod

from torch import Tensor

from cdcls.adapt.base import Head


class Linear(Head):
    """Every class weighs the same, also in the centre. The penalty is relative to the support's variance."""

    def __init__(self, penalty: float, standardize: bool) -> None:
        self.penalty, self.standardize, self.geometric = penalty, standardize, not standardize

    def fit(self, support: Tensor, targets: Tensor) -> None:
        shots, way = targets.shape
        weights = targets @ (shots / way / targets.sum(0))  # (S,), of mean 1
        self.centre = (weights / shots @ support)[:, None]
        x = scaled = support - self.centre
        if self.standardize:  # the support takes the queries' factor too
            spread = (weights @ x.square())[:, None] / shots
            scaled = x * (spread + spread.mean(2, keepdim=True)).clamp_min(1e-12).reciprocal()
        gram = scaled @ x.mT
        variance = (gram.diagonal(dim1=1, dim2=2) @ weights / shots).clamp_min(1e-12)
        self.weights = self.coefficients(gram, targets, weights, self.penalty * variance[:, None, None]).mT @ scaled

    def logits(self, query: Tensor) -> Tensor:
        return (self.weights @ query.mT - self.weights @ self.centre.mT).mT

    @abstractmethod
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        """(E, S, W): the classifier as a combination of the centred support. `penalty` is (E, 1, 1)."""

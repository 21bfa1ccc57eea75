"""What ridge and logistic regression share: a penalised linear classifier on the centred support."""

from abc import abstractmethod

from torch import Tensor

from cdcls.adapt.base import Head


class CentredSupport:
    """A centred support (E, S, D) and its Gram matrix. This is the costly part of a fit, and heads can share it."""

    def __init__(self, support: Tensor, targets: Tensor, standardize: bool) -> None:
        shots, counts = len(targets), targets.sum(0)
        self.targets = targets
        self.weights = targets @ (shots / counts.count_nonzero() / counts.clamp_min(1))  # (S,), of mean 1
        self.centre = (self.weights / shots @ support)[:, None]
        x = self.scaled = support - self.centre
        if standardize:  # the support takes the queries' factor too
            spread = (self.weights @ x.square())[:, None] / shots
            self.scaled = x * (spread + spread.mean(2, keepdim=True)).clamp_min(1e-12).reciprocal()
        self.gram = self.scaled @ x.mT
        self.variance = (self.gram.diagonal(dim1=1, dim2=2) @ self.weights / shots).clamp_min(1e-12)


class LinearHead(Head):
    """A linear classifier in which every class weighs the same. The penalty is relative to the support's variance."""

    def __init__(self, penalty: float, standardize: bool) -> None:
        self.penalty, self.standardize, self.geometric = penalty, standardize, not standardize

    def fit(self, support: Tensor, targets: Tensor) -> None:
        self.fit_centred(CentredSupport(support, targets, self.standardize))

    def fit_centred(self, support: CentredSupport) -> None:
        penalty = self.penalty * support.variance[:, None, None]
        self.weights = self.coefficients(support.gram, support.targets, support.weights, penalty).mT @ support.scaled
        self.bias = -self.weights @ support.centre.mT  # (E, W, 1)

    def logits(self, query: Tensor) -> Tensor:
        return (self.weights @ query.mT + self.bias).mT

    @abstractmethod
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        """(E, S, W): the classifier as a combination of the centred support. `penalty` is (E, 1, 1)."""

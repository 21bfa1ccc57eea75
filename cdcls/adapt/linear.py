"""What ridge and logistic regression share: a penalised linear classifier on the centred support."""

from abc import abstractmethod

from torch import Tensor

from cdcls.adapt.base import Head
from cdcls.adapt.large_support import MOST_FOR_GRAM, LargeSupport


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
        if len(support) == 1 and len(targets) > MOST_FOR_GRAM:
            labels, everything = targets.argmax(1), targets.new_ones(len(targets)).bool()
            self.fit_large(LargeSupport([support[0]], labels, targets.shape[1], everything, self.standardize))
        else:
            self.fit_centred(CentredSupport(support, targets, self.standardize))

    def fit_centred(self, support: CentredSupport) -> None:
        penalty = self.penalty * support.variance[:, None, None]
        self.weights = self.coefficients(support.gram, support.targets, support.weights, penalty).mT @ support.scaled
        self.bias = -self.weights @ support.centre.mT  # (E, W, 1)

    def fit_large(self, support: LargeSupport) -> None:
        """The classifier of `fit_centred` for one episode, in time and memory that grow linearly with its support."""
        self.weights = support.minimise(self.loss, self.curvature(support.way), self.penalty)[None]
        self.bias = -self.weights @ support.centre[:, None]

    def logits(self, query: Tensor) -> Tensor:
        return (self.weights @ query.mT + self.bias).mT

    @abstractmethod
    def coefficients(self, gram: Tensor, targets: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
        """(E, S, W): the classifier as a combination of the centred support. `penalty` is (E, 1, 1)."""

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(S,) for the logits (S, W): what `coefficients` minimises, before the weights and the penalty."""

    @abstractmethod
    def curvature(self, way: int) -> float:
        """About the second derivative of the loss. It bears only on how many steps a large support takes."""

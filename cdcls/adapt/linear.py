"""The linear heads: ridge and logistic regression."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.base import Head

# Fitting a linear classifier on a support that is too large for its Gram matrix, in passes over its features.

MOST_FOR_GRAM = 2048  # images
_BATCH = 2048
_MOST_STEPS = 100


class LargeSupport:
    """The `used` rows of some features, whose `pieces`, each (N, D), lie side by side. They are never copied whole.

    The weights, the centre and the scale are those of `CentredSupport`.
    """

    def __init__(self, pieces: Sequence[Tensor], labels: Tensor, way: int, used: Tensor, standardize: bool) -> None:
        self.pieces, self.labels, self.way, self.shots = pieces, labels, way, int(used.sum())
        counts = torch.bincount(labels[used], minlength=way)
        self.shares = used / (counts.count_nonzero() * counts.clamp_min(1)[labels])  # (N,), of sum 1
        self.centre = torch.cat([self.shares @ piece for piece in pieces])
        spread = torch.zeros_like(self.centre)
        for rows in self._batches():
            spread += self.shares[rows] @ self._centred(rows).square_()
        self.scale = (spread + spread.mean()).clamp_min(1e-12).rsqrt() if standardize else torch.ones_like(spread)
        self.variance = (spread @ self.scale.square()).clamp_min(1e-12)
        self.axes, self.squares = self._main_axes()

    def minimise(self, loss: Callable[[Tensor, Tensor], Tensor], curvature: float, penalty: float) -> Tensor:
        """(W, D) for centred features: the classifier with the least Σ weight · loss + penalty · variance · ‖it‖² / 2.

        `loss` takes logits and labels, and `curvature` is about its second derivative. L-BFGS runs in coordinates in
        which the main axes are equally steep, so that it needs tens of steps and not thousands.
        """
        decay = penalty * self.variance / self.shots
        stretch = (curvature * self.squares + decay).rsqrt()

        def stretched(x: Tensor) -> Tensor:
            return stretch[0] * x + (x @ self.axes * (stretch - stretch[0])) @ self.axes.T

        def objective() -> float:
            classifier = stretched(position)
            total, gradient = self._loss_and_gradient(classifier * self.scale, loss)
            position.grad = stretched(gradient * self.scale + decay * classifier)
            return total + float(decay * classifier.square().sum() / 2)

        position = self.centre.new_zeros(self.way, len(self.centre))
        options = {"max_iter": _MOST_STEPS, "history_size": 8, "tolerance_change": 1e-6}
        torch.optim.LBFGS([position], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
        return stretched(position) * self.scale

    def _loss_and_gradient(self, classifier: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> tuple[float, Tensor]:
        widths = [piece.shape[1] for piece in self.pieces]
        total, gradient, bias = 0.0, torch.zeros_like(classifier), -classifier @ self.centre
        bias_gradient = torch.zeros_like(bias)
        for rows in self._batches():
            logits = bias.repeat(len(self.labels[rows]), 1)
            for piece, part in zip(self.pieces, classifier.split(widths, 1), strict=True):
                logits.addmm_(piece[rows], part.T)
            with torch.enable_grad():
                value = self.shares[rows] @ loss(logits.requires_grad_(), self.labels[rows])
                (errors,) = torch.autograd.grad(value, logits)
            for piece, part in zip(self.pieces, gradient.split(widths, 1), strict=True):
                part.addmm_(errors.T, piece[rows])
            bias_gradient += errors.sum(0)
            total += value.item()
        return total, gradient - bias_gradient.outer(self.centre)

    def _main_axes(self) -> tuple[Tensor, Tensor]:
        """Unit vectors (D, K), and the variances (K,) along them in rising order, from a sample of the images."""
        size = min(max(self.shots // 16, 1024), 3072)  # more axes save steps, which pays where a step is costly
        draws = torch.Generator().manual_seed(0)
        rows = torch.multinomial(self.shares.cpu(), size, replacement=True, generator=draws)
        sample = (self._centred(rows.to(self.shares.device)) * self.scale).cpu()
        mixes = torch.linalg.eigh(sample @ sample.T).eigenvectors[:, -min(3 * size // 4, sample.shape[1]) :]
        axes = torch.linalg.qr(sample.T @ mixes.flip(1)).Q.flip(1)
        return axes.to(self.scale), (sample @ axes).square().mean(0).to(self.scale)

    def _centred(self, rows: slice | Tensor) -> Tensor:
        return torch.cat([piece[rows] for piece in self.pieces], dim=1).sub_(self.centre)

    def _batches(self) -> Iterator[slice]:
        return (slice(start, start + _BATCH) for start in range(0, len(self.labels), _BATCH))


# What ridge and logistic regression share: a penalised linear classifier on the centred support.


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


# Ridge regression on one-hot classes: one S × S solve an episode, however wide the features are.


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


# Multinomial logistic regression: it minimises Σ weight · cross-entropy + penalty · ‖classifier‖² / 2.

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

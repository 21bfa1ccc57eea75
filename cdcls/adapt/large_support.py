"""Fitting a linear classifier on a support that is too large for its Gram matrix, in passes over its features."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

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

"""Telling whether an image is like those that a classifier was fitted on, by its distance to the nearest of them."""

from collections.abc import Mapping
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

SKETCH_WIDTH = 1024
_TENSORS = ("signs", "references", "threshold")


def sketch(features: Tensor, signs: Tensor) -> Tensor:
    """(B, F) → (B, at most SKETCH_WIDTH), with nearly the same distances: stretches are added with random signs."""
    width = min(signs.shape[0], SKETCH_WIDTH)
    padded = F.pad(features * signs, (0, -signs.shape[0] % width))
    return padded.unflatten(1, (-1, width)).sum(1)


class Familiarity(nn.Module):
    """Features (B, F) → (B,) whether the nearest of the `references`, which are sketches, is within `threshold`."""

    signs: Tensor
    threshold: Tensor
    centre: Tensor
    centred: Tensor
    squares: Tensor

    def __init__(self, signs: Tensor, references: Tensor, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("signs", signs)
        self.register_buffer("threshold", threshold)
        # Measured from the references' middle, the terms of a squared distance are small, and do not cancel in fp32.
        self.register_buffer("centre", references.mean(0))
        self.register_buffer("centred", references - self.centre)
        self.register_buffer("squares", self.centred.square().sum(1))

    def distances(self, features: Tensor) -> Tensor:
        """(B, F) → (B, R), to each reference."""
        x = sketch(features, self.signs) - self.centre
        return (x.square().sum(1, keepdim=True) - 2 * x @ self.centred.T + self.squares).clamp_min(0).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return self.distances(features).amin(1) <= self.threshold

    def extras(self) -> dict[str, Tensor]:
        """Its tensors, as an export keeps them."""
        tensors = self.signs, self.centred + self.centre, self.threshold
        return {f"familiar.{name}": tensor for name, tensor in zip(_TENSORS, tensors, strict=True)}

    @classmethod
    def of_extras(cls, extras: Mapping[str, Tensor]) -> Self | None:
        if "familiar.threshold" not in extras:
            return None
        return cls(*(extras[f"familiar.{name}"] for name in _TENSORS)).eval()

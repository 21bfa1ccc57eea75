"""Features that are mixed with those of an image's nearest unlabelled images."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DIRECTIONS = 64
TENSORS = ("mean", "projection", "usual_share", "pool", "groups")
_MOST_TO_FIT_ON = 1000  # images that the principal directions are found from
_COPY = 0.995  # the cosine above which a pool's image is the image itself
_BATCH = 1000  # images that are compared with the pool at a time


class Neighbours(nn.Module):
    """Features (B, F) → (B, at most DIRECTIONS). A row depends on that image and the pool alone."""

    mean: Tensor  # (F,)
    projection: Tensor  # (F, K)
    usual_share: Tensor  # (1,) of a new image's variance that the projection keeps, if it is of the pool's kind
    pool: Tensor  # (N, K) projected
    groups: Tensor  # (N,) ids that join the pool's images of one patient, lesion or object
    smoothed: Tensor  # (N, K) each mixed with its own neighbours

    def __init__(self, tensors: Mapping[str, Tensor], count: int) -> None:
        super().__init__()
        for name in TENSORS:
            self.register_buffer(name, tensors[name])
        self.count = min(count, len(self.pool))
        self.register_buffer(
            "smoothed", F.normalize(self.pool + self._sum_of_nearest(self.pool, self.groups, self.pool))
        )

    @classmethod
    def fit(cls, features: Tensor, groups: Tensor, count: int) -> Self:
        """From a pool's features (N, F)."""
        mean = features.mean(0)
        centred = features[:: math.ceil(len(features) / _MOST_TO_FIT_ON)] - mean
        directions = max(1, min(DIRECTIONS, len(centred) // 3, features.shape[1]))
        projection = _projection(centred, directions)
        held_out = torch.arange(len(centred), device=centred.device) % 5 == 0
        usual_share = _kept_share(centred[held_out], _projection(centred[~held_out], directions))[None]
        pool = F.normalize(features @ projection - mean @ projection)
        tensors = mean, projection, usual_share, pool, groups.to(pool.device)
        return cls(dict(zip(TENSORS, tensors, strict=True)), count)

    def forward(self, features: Tensor, groups: Tensor | None = None) -> Tensor:
        """Given the images' `groups`, in the pool's ids, none is a neighbour of its own group."""
        own = F.normalize((features - self.mean) @ self.projection)
        return F.normalize(own + self._sum_of_nearest(own, groups, self.smoothed) / self.count)

    def _sum_of_nearest(self, own: Tensor, groups: Tensor | None, values: Tensor) -> Tensor:
        """(B, K): for each image, the sum of `values` over its nearest images in the pool."""
        if not torch.compiler.is_exporting() and len(own) > _BATCH:
            batches = [slice(start, start + _BATCH) for start in range(0, len(own), _BATCH)]
            return torch.cat(
                [self._sum_of_nearest(own[at], groups if groups is None else groups[at], values) for at in batches]
            )
        cosines = own @ self.pool.T
        barred = cosines > _COPY
        if groups is not None:
            barred |= groups[:, None] == self.groups
        nearness, nearest = cosines.masked_fill(barred, -2).topk(self.count)
        return (values[nearest] * (nearness > -2)[..., None]).sum(1)

    def likeness(self, features: Tensor) -> float:
        """About 1 for images of the pool's kind. It is less for others, whose differences the projection loses."""
        return float(_kept_share(features.to(self.mean.device) - self.mean, self.projection) / self.usual_share)

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name).cpu() for name in TENSORS}


def _projection(centred: Tensor, directions: int) -> Tensor:
    """(F, directions): the principal directions, each divided by the fourth root of its variance."""
    # There are fewer images than wide features have dimensions, so the images' products are decomposed.
    squares, vectors = torch.linalg.eigh((centred @ centred.T).cpu().double())
    squares = squares[-directions:].clamp_min(1e-6 * squares[-1] + 1e-30)
    return centred.T @ (vectors[:, -directions:] * squares**-0.75).float().to(centred.device)


def _kept_share(centred: Tensor, projection: Tensor) -> Tensor:
    return (F.normalize(centred) @ F.normalize(projection, dim=0)).square().sum(1).mean()

"""A method of your own: train on a random share of each image's patches."""

import torch

import cdcls


class PatchDropout(cdcls.Method):
    per_image = True  # it never mixes images, so a batch may be cut up to fit in memory

    def __init__(self, share: float = 0.25):
        super().__init__()
        self.share = share

    def tokens(self, x: torch.Tensor) -> torch.Tensor:
        images, patches, _ = x.shape
        kept = max(1, round((1 - self.share) * patches))
        order = torch.rand(images, patches, 1, device=x.device).argsort(1)
        return x.take_along_dim(order[:, :kept], dim=1)

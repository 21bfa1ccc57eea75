"""Mixup (Zhang et al., 2018): train on blends of two images, with the same blend of their labels."""

import numpy as np
import torch

import cdcls


class Mixup(cdcls.Method):
    per_image = replayable = True  # `batch` runs before a step is cut up or replayed

    def __init__(self, alpha: float = 0.2):
        super().__init__()
        self.alpha = alpha

    def setup(self, setup: cdcls.Setup) -> None:
        self.classes = setup.classes

    def batch(self, batch: cdcls.Batch) -> cdcls.Batch:
        share = np.random.beta(self.alpha, self.alpha)
        share = max(share, 1 - share)  # so that the label, and with it the domain token, is the main image's
        targets = torch.eye(self.classes, device=batch.labels.device)[batch.labels]
        return batch._replace(
            images=share * batch.images + (1 - share) * batch.images.flip(0),
            targets=share * targets + (1 - share) * targets.flip(0),
        )

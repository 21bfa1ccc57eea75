"""A frozen copy of the pretrained model, for methods that distil from it."""

from functools import cached_property

import torch
from torch import Tensor

from cdcls import hardware
from cdcls.model import Backbone, ClsViT
from cdcls.settings import TrialSettings


class Pretrained:
    """It is built on first use. It is no `nn.Module`, so a method that keeps it does not put it in checkpoints."""

    def __init__(self, backbone: Backbone, settings: TrialSettings, device: torch.device) -> None:
        self._backbone, self._settings, self._device = backbone, settings, device

    @cached_property
    def module(self) -> ClsViT:
        """It takes normalised images, and has timm's ViT as `vit`."""
        model = ClsViT(self._backbone, self._settings.backbone.image_size)
        return model.requires_grad_(False).eval().to(self._device)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """(B, 3, size, size) in [0, 1] → the final CLS outputs, (B, D)."""
        with hardware.autocast(self._device, self._settings.train.precision):
            return self.module(self.module.normalize(images))

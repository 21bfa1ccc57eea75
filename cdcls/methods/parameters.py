"""Training only a part of the backbone: `train.parameters`. Both methods use the `prepare` hook alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from cdcls.methods.base import Hooks
from cdcls.settings import TrainSettings
from cdcls.tokens import random_tokens


class PartialTraining(Hooks):
    replayable = per_image = True
    _key = "backbone"  # what it adds learns at the backbone's rate

    def __init__(self, train: TrainSettings) -> None:
        self.train = train

    def prepare(self, vit: Any) -> None:
        for parameter in vit.parameters():
            if parameter is not vit.cls_token:  # `cls.train` decides that
                parameter.requires_grad_(False)


class Norms(PartialTraining):
    """Only the layer norms and the biases learn."""

    def prepare(self, vit: Any) -> None:
        super().prepare(vit)
        for module in vit.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if name == "bias" or isinstance(module, nn.LayerNorm):
                    parameter.requires_grad_(True)


class Lora(PartialTraining):
    """LoRA (Hu et al., 2022) on each block's fused query-key-value projection and on its output projection."""

    def prepare(self, vit: Any) -> None:
        super().prepare(vit)
        for number, block in enumerate(vit.blocks):
            for name in ("qkv", "proj"):
                layer = block.attn.get_submodule(name)
                rank, std = self.train.lora_rank, 1 / math.sqrt(3 * layer.in_features)  # that of nn.Linear
                down = random_tokens(rank, layer.in_features, std, self.train.seed, f"lora {number} {name}")
                register_parametrization(layer, "weight", LowRankUpdate(down, layer.out_features))


class LowRankUpdate(nn.Module):
    """weight + up @ down. `up` starts at zero, and the scale alpha / rank is 1."""

    def __init__(self, down: Tensor, outputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(torch.zeros(outputs, len(down)))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down

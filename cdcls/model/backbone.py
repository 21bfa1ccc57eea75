"""A ViT's architecture together with weights that are known to fill it."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from cdcls.errors import InputError, first_few
from cdcls.model.architecture import Architecture
from cdcls.model.tensors import read_tensors, write_tensors


@dataclass(eq=False)
class Backbone:
    architecture: Architecture
    tensors: dict[str, Tensor]  # timm's names; `pos_embed` has a slot for the CLS token and each register

    @classmethod
    def checked(cls, architecture: Architecture, tensors: dict[str, Tensor], origin: str) -> Self:
        """Refuses a missing, unexpected, misshapen or non-finite tensor."""
        if "cls_token" not in tensors:
            raise InputError(f"{origin} has no CLS token (cls_token), which CD-CLS needs. Choose a ViT with one.")
        if "pos_embed" not in tensors:
            raise InputError(f"{origin} has no tensor pos_embed. Choose a ViT with learned positions.")
        positions = _with_prefix_slots(tensors["pos_embed"], architecture.registers, origin)
        backbone = cls(architecture, tensors | {"pos_embed": positions})
        wanted, given = architecture.skeleton(backbone.native_size).state_dict(), backbone.tensors
        faults = {
            "missing": sorted(wanted.keys() - given.keys()),
            "unexpected": sorted(given.keys() - wanted.keys()),
            "wrong shape": [
                f"{key} {tuple(given[key].shape)} instead of {tuple(tensor.shape)}"
                for key, tensor in wanted.items()
                if key in given and given[key].shape != tensor.shape
            ],
            "not finite": [key for key, tensor in given.items() if not tensor.isfinite().all()],
        }
        if found := [f"{fault}: {first_few(keys, 3)}" for fault, keys in faults.items() if keys]:
            raise InputError(
                f"{origin} does not fit its architecture ({'; '.join(found)}). "
                "Check that the file is whole, and that the backbone's name is the one it was made for."
            )
        return backbone

    @property
    def native_size(self) -> int:
        patches = self.tensors["pos_embed"].shape[1] - 1 - self.architecture.registers
        return math.isqrt(patches) * self.architecture.patch_size

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256(self.architecture.model_dump_json(exclude_defaults=True).encode())
        for key in sorted(self.tensors):
            hasher.update(self.tensors[key].contiguous().numpy().data)
        return hasher.hexdigest()[:16]

    def check_size(self, image_size: int) -> None:
        patch = self.architecture.patch_size
        if image_size % patch or image_size < patch:
            below = max(patch, image_size // patch * patch)
            raise InputError(
                f"The image size {image_size} is not a multiple of the backbone's patch size {patch}. "
                f"Use {below} or {below + patch}."
            )

    def build(self, image_size: int) -> VisionTransformer:
        """A timm module with its own copy of the weights."""
        self.check_size(image_size)
        tensors = {key: tensor.clone() for key, tensor in self.tensors.items()}
        tensors["pos_embed"] = resample_abs_pos_embed(
            tensors["pos_embed"],
            new_size=[image_size // self.architecture.patch_size] * 2,
            num_prefix_tokens=1 + self.architecture.registers,
            antialias=False,
        )
        vit = self.architecture.skeleton(image_size)
        vit.load_state_dict(tensors, assign=True)
        return vit

    def save(self, path: Path) -> None:
        write_tensors(path, self.tensors, {"architecture": self.architecture.model_dump_json()})

    @classmethod
    def open(cls, path: Path) -> Self:
        tensors = read_tensors(path)
        with safe_open(path, "pt") as file:
            return cls(Architecture.model_validate_json(file.metadata()["architecture"]), tensors)


def _with_prefix_slots(positions: Tensor, registers: int, origin: str) -> Tensor:
    """The positions, with zeros for a CLS token or registers that the model gives no position."""
    for present in (1 + registers, 1, 0):
        patches = positions.shape[1] - present if positions.ndim == 3 else 0
        if patches > 0 and math.isqrt(patches) ** 2 == patches:
            zeros = positions.new_zeros(1, 1 + registers - present, positions.shape[2])
            return torch.cat([positions[:, :present], zeros, positions[:, present:]], dim=1)
    raise InputError(f"{origin}: pos_embed {tuple(positions.shape)} is not a square grid. Choose a plain ViT.")

"""A ViT's architecture, and its weights."""

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import timm
import torch
from safetensors import safe_open
from timm.layers import GluMlp, LayerNorm, LayerScale, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from cdcls.errors import InputError, first_few
from cdcls.model.tensors import read_tensors, write_tensors
from cdcls.schema import Settings

_UNSUPPORTED = {
    "dist_token|distillation_token": "a distillation token, as DeiT's distilled models do",
    "rope": "rotary positions, as DINOv3 and EVA-02 do",
    "relative_position|rel_pos": "relative positions, as BEiT and Swin do",
    r"q_norm\.": "normalised queries and keys",
    r"patch_embed\.backbone": "a convolutional stem",
    "lora_": "LoRA adapters that are not merged into its weights",
}


def refuse_unsupported(names: Iterable[str], origin: str) -> None:
    for name in names:
        for pattern, feature in _UNSUPPORTED.items():
            if re.search(rf"(^|\.)({pattern})", name):
                raise InputError(
                    f"{origin} has {feature} ({name}), which is not supported. "
                    "Choose a plain ViT with one CLS token and learned positions, such as DINO, DINOv2 or DeiT III."
                )


class AmbiguousModelError(InputError):
    """The weights could be several models, which take their images or compute differently."""


class Architecture(Settings):
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"] = "gelu"
    qkv_bias: bool = True
    layer_scale: bool = False
    pre_norm: bool = False
    registers: int = 0
    antialias: bool = False  # in resampling the positions. DINOv2 was trained with it where it has registers
    norm_eps: float = 1e-6
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    @property
    def is_ambiguous(self) -> bool:
        """Whether published models have these shapes, and differ in their heads, activation or normalisation."""
        if self.pre_norm or self.registers not in (0, 4):  # the CLIPs; TIPS and RADIO
            return True
        only_dino = (self.patch_size, self.width) == (8, 384)
        # With layer scales it is DINOv2 or DeiT III, which agree.
        return self.depth in (12, 24) and self.patch_size in (8, 16, 32) and not (self.layer_scale or only_dino)

    def timm_arguments(self, image_size: int) -> dict[str, Any]:
        """Those arguments of timm's `VisionTransformer` that JSON can hold."""
        return {
            "img_size": image_size,
            "patch_size": self.patch_size,
            "embed_dim": self.width,
            "depth": self.depth,
            "num_heads": self.heads,
            "mlp_ratio": (self.mlp_width + 0.5) / self.width,  # timm rounds the product down
            "act_layer": "silu" if self.activation == "swiglu" else self.activation,
            "qkv_bias": self.qkv_bias,
            "init_values": 1.0 if self.layer_scale else None,
            "pre_norm": self.pre_norm,
            "reg_tokens": self.registers,
            "num_classes": 0,
        }

    def skeleton(self, image_size: int) -> VisionTransformer:
        """The module without storage: nothing can run until every tensor has been assigned."""
        arguments = self.timm_arguments(image_size)
        if self.activation == "swiglu":
            arguments["mlp_layer"] = partial(GluMlp, gate_last=False)
        with torch.device("meta"):
            norm = partial(LayerNorm, eps=self.norm_eps)
            return VisionTransformer(**arguments, norm_layer=norm, weight_init="skip")

    @classmethod
    def of_timm(cls, name: str, **arguments: Any) -> Self:
        try:
            with torch.device("meta"):
                vit: Any = timm.create_model(name, **arguments)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"timm cannot build {name!r}: {error}. See timm.list_pretrained('vit*').") from None
        if getattr(vit, "cls_token", None) is None:
            raise InputError(f"{name} has no CLS token, which CD-CLS needs. Choose a ViT that has one.")
        refuse_unsupported((key for key, _ in (*vit.named_parameters(), *vit.named_modules())), name)
        if type(vit) is not VisionTransformer or not hasattr(vit.patch_embed.proj, "kernel_size"):
            raise InputError(f"{name} is a {type(vit).__name__}, not a plain ViT. Choose DINO, DINOv2 or DeiT III.")
        block: Any = vit.blocks[0]
        activations = {"GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "swiglu", "GELU": "gelu"}
        try:
            described = {
                "patch_size": vit.patch_embed.patch_size[0],
                "width": vit.embed_dim,
                "depth": len(vit.blocks),
                "heads": block.attn.num_heads,
                "mlp_width": block.mlp.fc1.out_features,
                "activation": activations[type(block.mlp.act).__name__],
                "qkv_bias": block.attn.qkv.bias is not None,
                "layer_scale": isinstance(block.ls1, LayerScale),
                "pre_norm": hasattr(vit.norm_pre, "weight"),
                "registers": vit.num_reg_tokens,
                "antialias": vit.num_reg_tokens > 0,
                "norm_eps": block.norm1.eps,
            }
        except (AttributeError, KeyError):
            raise InputError(f"{name} has unusual blocks. Choose a plain ViT, DINO or DINOv2.") from None
        preprocessing: Any = vit.pretrained_cfg
        return cls.parse(described | {key: preprocessing[key] for key in ("mean", "std")}, name)

    @classmethod
    def of_tensors(cls, tensors: dict[str, Tensor], origin: str) -> Self:
        """Shapes do not tell the number of heads, so this knows only the standard widths: 64 to a head."""
        try:
            width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
            mlp_width = tensors["blocks.0.mlp.fc1.weight"].shape[0]
            mlp_inner = tensors["blocks.0.mlp.fc2.weight"].shape[1]
        except KeyError as key:
            raise InputError(f"{origin} has no tensor {key}. Give a checkpoint with all of a ViT's weights.") from None
        if width not in (192, 384, 768, 1024, 1536):
            raise InputError(
                f"{origin} has the width {width}, which does not tell its number of heads. "
                "Name its architecture with --backbone (in a study, backbone.name)."
            )
        return cls(
            patch_size=patch_size,
            width=width,
            depth=1 + max(int(key.split(".")[1]) for key in tensors if key.startswith("blocks.")),
            heads=width // 64,
            mlp_width=mlp_width,
            activation="gelu" if mlp_width == mlp_inner else "swiglu",
            qkv_bias="blocks.0.attn.qkv.bias" in tensors,
            layer_scale="blocks.0.ls1.gamma" in tensors,
            pre_norm="norm_pre.weight" in tensors,
            registers=tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
            antialias="reg_token" in tensors,
        )


@dataclass(eq=False)
class Backbone:
    """An architecture, with weights that are known to fill it."""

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
            antialias=self.architecture.antialias,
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

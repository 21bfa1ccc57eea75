"""The shape of a ViT, whichever library described it, and the timm module that it stands for."""

from functools import partial
from typing import Any, Literal, Self

import timm
import torch
from timm.layers import GluMlp, LayerNorm, LayerScale
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from cdcls.errors import InputError
from cdcls.model.checkpoints import refuse_unsupported
from cdcls.schema import Settings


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
    norm_eps: float = 1e-6
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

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
            mlp_width, mlp_inner = (
                tensors["blocks.0.mlp.fc1.weight"].shape[0],
                tensors["blocks.0.mlp.fc2.weight"].shape[1],
            )
        except KeyError as key:
            raise InputError(
                f"{origin} is not a whole ViT: it has no tensor {key}. Give a checkpoint that holds all of a ViT's "
                "weights."
            ) from None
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
        )

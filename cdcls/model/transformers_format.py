"""Reading ViT and DINOv2 in the format of Transformers, without Transformers."""

import re
from typing import Any

import torch
from torch import Tensor

from cdcls.errors import InputError
from cdcls.model.architecture import Architecture

_RENAMES = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(attention\.)?(q|k|v)(uery|ey|alue|_proj)", r"attn.\2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def to_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names that are timm's already, or unknown, pass through."""
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".attn.q." in key]:
        parts = [key.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed and renamed[part].shape == renamed[key].shape for part in parts):
            renamed[key.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def read_architecture(config: dict[str, Any], preprocessor: dict[str, Any], origin: str) -> Architecture:
    family = config.get("model_type")
    if family not in ("vit", "dinov2", "dinov2_with_registers"):
        raise InputError(f"{origin} is a {family!r} model. CD-CLS needs a ViT or DINOv2, with a CLS token.")
    width, original = config.get("hidden_size", 768), family == "vit"
    activation = config.get("hidden_act", "gelu")
    activation = "gelu_tanh" if activation in ("gelu_new", "gelu_pytorch_tanh") else activation
    mlp_width = config.get("intermediate_size", 3072) if original else int(width * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        activation, mlp_width = "swiglu", 2 * ((int(mlp_width * 2 / 3) + 7) // 8 * 8)
    described = {
        "patch_size": config.get("patch_size", 14 if family == "dinov2" else 16),
        "width": width,
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "mlp_width": mlp_width,
        "activation": activation,
        "qkv_bias": config.get("qkv_bias", True),
        "layer_scale": not original,
        "registers": config.get("num_register_tokens", 4) if family == "dinov2_with_registers" else 0,
        "norm_eps": config.get("layer_norm_eps", 1e-12 if original else 1e-6),
    }
    described |= {key: preprocessor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in preprocessor}
    return Architecture.parse(described, origin)

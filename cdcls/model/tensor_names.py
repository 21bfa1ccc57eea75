"""The names that libraries give a ViT's tensors → timm's."""

import re

import torch
from torch import Tensor

PATCH_EMBEDDING = re.compile(
    r"(?<![^.])(patch_embed\.proj|embeddings\.patch_embeddings\.projection|conv_proj)\.weight$"
)

_TRANSFORMERS = [
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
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
_DINOV2 = [
    (r"^register_tokens", "reg_token"),
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # blocks in chunks
    (r"mlp\.w12", "mlp.fc1"),
    (r"mlp\.w3", "mlp.fc2"),
]
_TORCHVISION = [
    (r"^class_token", "cls_token"),
    (r"^conv_proj", "patch_embed.proj"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"^encoder\.ln\.", "norm."),
    (r"\.ln_(\d)", r".norm\1"),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    (r"^(blocks\.\d+\.mlp)\.(0|linear_1)\.", r"\1.fc1."),
    (r"^(blocks\.\d+\.mlp)\.(3|linear_2)\.", r"\1.fc2."),
]


def to_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under timm's names. Names that are timm's already, or unknown, pass through."""
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in (*_TRANSFORMERS, *_DINOV2, *_TORCHVISION):
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".attn.q." in key]:
        parts = [key.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed and renamed[part].shape == renamed[key].shape for part in parts):
            renamed[key.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed

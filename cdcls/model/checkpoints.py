"""The many ways of wrapping and naming a ViT's tensors → timm's names."""

import re
from typing import Any

import torch
from torch import Tensor

from cdcls.errors import InputError
from cdcls.model.transformers_format import to_timm_names

_WRAPPERS = ("teacher", "state_dict", "state", "model", "student")  # DINO and iBOT evaluate the teacher
_PREFIXES = re.compile(r"^((module|backbone|feature|_orig_mod|vit|dinov2|dinov2_with_registers)\.)+")
_NOT_THE_ENCODER = re.compile(
    r"(head|dino_head|ibot_head|classifier|pooler)\.|(embeddings\.)?(mask_token|masked_embed|domain_token)$"
)
_DINOV2_NAMES = {"register_tokens": "reg_token", "mlp.w12": "mlp.fc1", "mlp.w3": "mlp.fc2"}


def encoder_tensors(checkpoint: Any, origin: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The encoder's tensors in fp32 under timm's names, and the other tensors under their own."""
    while isinstance(checkpoint, dict) and (keys := [key for key in _WRAPPERS if key in checkpoint]):
        checkpoint = checkpoint[keys[0]]
    items = checkpoint.items() if isinstance(checkpoint, dict) else ()
    named = {_PREFIXES.sub("", str(key)): value.float() for key, value in items if torch.is_tensor(value)}
    if not named:
        raise InputError(f"{origin} holds no state dict, bare or under one of: {', '.join(_WRAPPERS)}.")
    others = {key: value for key, value in named.items() if _NOT_THE_ENCODER.match(key)}
    tensors = {}
    for key, value in to_timm_names({key: named[key] for key in named.keys() - others.keys()}).items():
        for theirs, ours in _DINOV2_NAMES.items():
            key = key.replace(theirs, ours)
        tensors[key] = value
    return tensors, others

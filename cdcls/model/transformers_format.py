"""Reading the configuration of a ViT in the format of Transformers, without Transformers."""

import logging
from typing import Any

from cdcls.errors import InputError
from cdcls.model.architecture import Architecture
from cdcls.model.checkpoints import refuse_unsupported

log = logging.getLogger(__name__)

_TELLTALE_TENSORS = {"deit": "distillation_token", "dinov3_vit": "rope_embeddings", "beit": "relative_position_bias"}


def read_architecture(config: dict[str, Any], preprocessor: dict[str, Any], origin: str) -> Architecture:
    family = config.get("model_type")
    original = family in ("vit", "vit_mae")
    if not original and family not in ("dinov2", "dinov2_with_registers"):
        refuse_unsupported([_TELLTALE_TENSORS.get(str(family), "")], origin)
        raise InputError(f"{origin} is a {family!r} model. CD-CLS needs a ViT, MAE or DINOv2, with a CLS token.")
    width = config.get("hidden_size", 768)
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
    architecture = Architecture.parse(described, origin)
    if not {"mean", "std"} <= described.keys() or not preprocessor.get("do_normalize", True):
        log.warning(
            "%s has no preprocessor_config.json that normalises its images. Assumed the mean %s and the deviation "
            "%s. If it was trained with others (Google's ViTs use 0.5), write them as image_mean and image_std in a "
            "preprocessor_config.json beside its config.json.",
            *(origin, architecture.mean, architecture.std),
        )
    return architecture

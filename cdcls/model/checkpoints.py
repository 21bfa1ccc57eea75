"""Finding a ViT's tensors in a checkpoint, and its architecture in a configuration of Transformers or OpenCLIP."""

import logging
import re
from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from cdcls.errors import InputError, counted, first_few
from cdcls.model.backbone import AmbiguousModelError, Architecture, refuse_unsupported

log = logging.getLogger(__name__)

_PATCH_EMBEDDING = re.compile(
    r"(?<![^.])(patch_embed\.proj|embeddings\.patch_embedding(s\.projection)?|conv_proj)\.weight$"
    r"|(?<![^.])(?<!embeddings\.)class_embedding$"  # OpenCLIP's own is `conv1`, as in every ResNet
)

# The names that libraries give a ViT's tensors → timm's.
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
_CLIP = [  # in Transformers and in OpenCLIP
    (r"^(embeddings\.)?class_embedding", "cls_token"),
    (r"^(embeddings\.position_embedding\.weight|positional_embedding)", "pos_embed"),
    (r"^(embeddings\.patch_embedding|conv1)\.", "patch_embed.proj."),
    (r"^(pre_layrnorm|ln_pre)\.", "norm_pre."),
    (r"^(post_layernorm|ln_post)\.", "norm."),
    (r"^(encoder\.layers|transformer\.resblocks)\.(\d)", r"blocks.\2"),
    (r"\.layer_norm(\d)", r".norm\1"),
    (r"\.ls_(\d)", r".ls\1"),
    (r"\.self_attn\.(q|k|v)_proj", r".attn.\1"),
    (r"\.attn\.in_proj_", ".attn.qkv."),
    (r"\.(self_)?attn\.out_proj", ".attn.proj"),
    (r"\.c_fc\.", ".fc1."),
    (r"\.c_proj\.", ".fc2."),
    (r"^proj$", "head.weight"),
    (r"^embeddings\.position_ids$", "buffer.position_ids"),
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


def _to_timm_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under timm's names. Names that are timm's already, or unknown, pass through."""
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in (*_CLIP, *_TRANSFORMERS, *_DINOV2, *_TORCHVISION):
            key = re.sub(pattern, replacement, key)
        is_clips = key in ("cls_token", "pos_embed") and tensor.ndim < 3
        renamed[key] = torch.atleast_2d(tensor)[None] if is_clips else tensor
    for key in [key for key in renamed if ".attn.q." in key]:
        parts = [key.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed and renamed[part].shape == renamed[key].shape for part in parts):
            renamed[key.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


_ENCODER = {"cls_token", "reg_token", "pos_embed", "patch_embed", "norm_pre", "blocks", "norm"}
_PRETRAINING_TOKEN = re.compile("mask|decoder|domain_token|center")
# In a file's or a tensor's name: DINO, iBOT, MAE, DeiT, torchvision, or the authors of CD-CLS.
_LIKE_DINO = re.compile(r"(?<![a-z])(dino|ibot|mae|deit|teacher|masked_embed|decoder_pos_embed|conv_proj|domain_token)")


class FoundEncoder(NamedTuple):
    tensors: dict[str, Tensor]  # in fp32, under timm's names
    dropped: list[str]
    summary: str
    remarks: list[str]
    is_like_dino: bool  # its maker is one of those that use ImageNet's mean and deviation, GELU, and 64 channels a head


def find_encoder(checkpoint: Any, origin: str) -> FoundEncoder:
    named = dict(_tensors_in(checkpoint, "", set()))
    places = [key[: found.start()] for key in named if (found := _PATCH_EMBEDDING.search(key))]
    if not places:
        refuse_unsupported(named, origin)
        raise InputError(
            f"{origin} holds no ViT under the names of timm, Transformers, OpenCLIP or torchvision: none of its "
            f"{counted(len(named), 'tensor')} ({first_few(named, 3)}) is a patch embedding. Give a ViT's checkpoint."
        )
    place, *others = sorted(places, key=_rank)
    elsewhere = tuple(other for other in others if not place.startswith(other))
    inside = {
        key.removeprefix(place): tensor.float()
        for key, tensor in named.items()
        if key.startswith(place) and not key.startswith(elsewhere)
    }
    tensors, remarks = _to_timm_names(inside), []
    refuse_unsupported(tensors, origin)
    if "fc_norm.weight" in tensors and "norm.weight" not in tensors:
        tensors = {key.removeprefix("fc_") if "fc_norm." in key else key: value for key, value in tensors.items()}
        remarks.append(
            f"{origin} was trained on the mean of its patch tokens, so its CLS token may be a weak feature. Try "
            "--parts mean (in a study, `features.parts: [mean]`). Its fc_norm is used as the final norm."
        )
    # A module beside the encoder is a head or a decoder. An unknown tensor within it, or a lone one, may take part.
    dropped = [
        key
        for key, tensor in tensors.items()
        if key.partition(".")[0] not in _ENCODER and ("." in key or not tensor.ndim or _PRETRAINING_TOKEN.search(key))
    ]
    tensors = {key: tensor for key, tensor in tensors.items() if key not in dropped}
    dropped += [_beside(place, key) for key in named if not key.startswith((place, *others))]
    summary = f"Loaded {counted(len(tensors), 'tensor')} from " + (f"{place[:-1]} in {origin}" if place else origin)
    if dropped:
        summary += f"; left out {first_few(sorted({key.partition('.')[0] for key in dropped}))}"
    if others:
        summary += f"; passed over the ViT in {first_few(other[:-1] or 'its top level' for other in others)}"
    is_like_dino = any(map(_LIKE_DINO.search, [Path(origin).name.lower(), *named]))
    return FoundEncoder(tensors, dropped, f"{summary}.", remarks, is_like_dino)


def _tensors_in(content: Any, place: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested mappings, under a dotted name."""
    if torch.is_tensor(content):
        yield re.sub(r"(_orig_mod|_\w+_wrapped_module)\.", "", place[:-1]), content
    elif isinstance(content, dict | list | tuple) and id(content) not in seen:
        for key, inner in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _tensors_in(inner, f"{place}{key}.", seen | {id(content)})


def _rank(place: str) -> tuple[bool, ...]:
    """A sort key among a checkpoint's networks.

    DINO and iBOT evaluate the teacher, and others the network that was trained, not its running average.
    """
    words, wrapper = set(re.findall("[a-z]+", place.lower())), place.partition(".")[0]
    averaged = not words.isdisjoint({"ema", "momentum", "swa", "k"})
    return "teacher" not in words, averaged, *(wrapper != name for name in ("state_dict", "state", "model", "student"))


def _beside(place: str, key: str) -> str:
    """A tensor's name from where it parts from the encoder's."""
    steps, parts = place.split("."), key.split(".")
    return ".".join(parts[sum(takewhile(bool, map(eq, steps, parts))) :])


_CLIP_DEFAULTS = {"hidden_act": "quick_gelu", "patch_size": 32, "layer_norm_eps": 1e-5}
_CLIP_PIXELS = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
_TELLTALE_TENSORS = {"deit": "distillation_token", "dinov3_vit": "rope_embeddings", "beit": "relative_position_bias"}


def read_architecture(config: dict[str, Any], preprocessor: dict[str, Any], origin: str) -> Architecture:
    family = config.get("model_type")
    if family in ("clip", "clip_vision_model"):
        vision = config.get("vision_config_dict") or config.get("vision_config") or config
        config, preprocessor = _CLIP_DEFAULTS | vision, _CLIP_PIXELS | preprocessor
    elif family not in ("vit", "vit_mae", "dinov2", "dinov2_with_registers"):
        refuse_unsupported([_TELLTALE_TENSORS.get(str(family), "")], origin)
        raise InputError(f"{origin} is a {family!r} model. CD-CLS needs a ViT, MAE, DINOv2 or CLIP, with a CLS token.")
    original = not family.startswith("dinov2")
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
        "antialias": family == "dinov2_with_registers",
        "pre_norm": family.startswith("clip"),
        "norm_eps": config.get("layer_norm_eps", 1e-12 if original else 1e-6),
    }
    described |= {key: preprocessor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in preprocessor}
    if not preprocessor.get("do_normalize", True):
        described |= {"mean": (0, 0, 0), "std": (1, 1, 1)}
    architecture = Architecture.parse(described, origin)
    if family == "vit" and not {"mean", "std"} <= described.keys():  # the other families have one normalisation
        problem = f"{origin} has no preprocessor_config.json that says how its images are normalised."
        remedy = "Copy that file from the model that it was trained from, or write one with image_mean and image_std."
        if architecture.is_ambiguous:
            raise AmbiguousModelError(f"{problem} Google's ViTs and DINO differ in that. {remedy}")
        log.warning(
            "%s Assumed the mean %s and the deviation %s. %s", problem, architecture.mean, architecture.std, remedy
        )
    return architecture


def read_open_clip_architecture(config: dict[str, Any], origin: str) -> Architecture:
    model = config.get("model_cfg", {})
    vision = model.get("vision_cfg", {})
    pixels = {key: config.get("preprocess_cfg", {}).get(key, _CLIP_PIXELS[f"image_{key}"]) for key in ("mean", "std")}
    if vision.get("timm_model_name"):
        return Architecture.of_timm(vision["timm_model_name"]).replace(pixels, origin)
    if not isinstance(vision.get("layers", 12), int) or vision.get("attentional_pool"):
        raise InputError(f"{origin} has a ResNet, or pools by attention. Choose a CLIP whose ViT gives its CLS token.")
    width = vision.get("width", 768)
    gelu = "gelu_tanh" if (vision.get("act_kwargs") or {}).get("approximate") == "tanh" else "gelu"
    described = {
        "patch_size": vision.get("patch_size", 16),
        "width": width,
        "depth": vision.get("layers", 12),
        "heads": width // vision.get("head_width", 64),
        "mlp_width": int(width * vision.get("mlp_ratio", 4)),
        "activation": "quick_gelu" if model.get("quick_gelu") else gelu,
        "layer_scale": vision.get("ls_init_value") is not None,
        "pre_norm": not vision.get("no_ln_pre"),
        "norm_eps": (vision.get("norm_kwargs") or {}).get("eps", 1e-5),
    }
    return Architecture.parse(described | pixels, origin)

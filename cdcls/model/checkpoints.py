"""Finding a ViT among a checkpoint's tensors, however it is wrapped and named."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cdcls.errors import InputError, counted, first_few
from cdcls.model.tensor_names import PATCH_EMBEDDING, to_timm_names

_ENCODER = {"cls_token", "reg_token", "pos_embed", "patch_embed", "norm_pre", "blocks", "norm"}
_PRETRAINING_TOKEN = re.compile("mask|decoder|domain_token|center")
_UNSUPPORTED = {
    "dist_token|distillation_token": "a distillation token, as DeiT's distilled models do",
    "rope": "rotary positions, as DINOv3 and EVA-02 do",
    "relative_position|rel_pos": "relative positions, as BEiT and Swin do",
    r"q_norm\.": "normalised queries and keys",
    r"patch_embed\.backbone": "a convolutional stem",
    "lora_": "LoRA adapters that are not merged into its weights",
}


class FoundEncoder(NamedTuple):
    tensors: dict[str, Tensor]  # in fp32, under timm's names
    dropped: list[str]
    summary: str
    remarks: list[str]


def find_encoder(checkpoint: Any, origin: str) -> FoundEncoder:
    named = dict(_tensors_in(checkpoint, "", set()))
    places = [key[: found.start()] for key in named if (found := PATCH_EMBEDDING.search(key))]
    if not places:
        refuse_unsupported(named, origin)
        raise InputError(
            f"{origin} holds no ViT under the names of timm, Transformers, DINOv2 or torchvision: none of its "
            f"{counted(len(named), 'tensor')} ({first_few(named, 3)}) is a patch embedding. Give a ViT's checkpoint."
        )
    place, *others = sorted(places, key=_rank)
    elsewhere = tuple(other for other in others if not place.startswith(other))
    inside = {
        key.removeprefix(place): tensor.float()
        for key, tensor in named.items()
        if key.startswith(place) and not key.startswith(elsewhere)
    }
    tensors, remarks = to_timm_names(inside), []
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
    owners = Counter(key.partition(".")[0] for key in dropped)
    summary = f"Loaded {counted(len(tensors), 'tensor')} from " + (f"{place[:-1]} in {origin}" if place else origin)
    if dropped:
        summary += (
            f"; left out the tensors of {first_few(f'{owner} ({count})' for owner, count in owners.most_common())}"
        )
    if others:
        summary += f"; passed over the ViT in {first_few(other[:-1] or 'its top level' for other in others)}"
    return FoundEncoder(tensors, dropped, f"{summary}.", remarks)


def refuse_unsupported(names: Iterable[str], origin: str) -> None:
    for name in names:
        for pattern, feature in _UNSUPPORTED.items():
            if re.search(rf"(^|\.)({pattern})", name):
                raise InputError(
                    f"{origin} has {feature} ({name}), which is not supported. "
                    "Choose a plain ViT with one CLS token and learned positions, such as DINO, DINOv2 or DeiT III."
                )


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

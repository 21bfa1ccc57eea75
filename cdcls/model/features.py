"""What is read from a ViT: pieces of its blocks' outputs, averaged over views of the image."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cdcls.errors import InputError
from cdcls.settings import FeatureSettings

PATCH_PARTS = {"mean", "std"}


class Piece(NamedTuple):
    """D of an image's features. Each has length 1, but for the part `raw`, the last CLS output as it is."""

    block: int
    part: str


def pieces_of(features: FeatureSettings, depth: int, cls_block: int) -> list[Piece]:
    """The pieces that the features consist of, block after block."""
    named = {
        "last": [depth],
        "last4": range(max(1, depth - 3), depth + 1),
        "spread": sorted({math.ceil(depth * quarter / 4) for quarter in (1, 2, 3, 4)}),
        "all": range(1, depth + 1),
    }
    blocks = named[features.blocks] if isinstance(features.blocks, str) else features.blocks
    if max(blocks) > depth:
        raise InputError(f"features.blocks has {max(blocks)}, but the backbone has {depth} blocks. Use 1 to {depth}.")
    if list(blocks) == [depth] and features.parts == ("cls",):
        return [Piece(depth, "raw")]
    pieces = [Piece(block, part) for block in blocks for part in features.parts if part != "cls" or block >= cls_block]
    if not pieces:
        raise InputError(
            f"features.blocks is {list(blocks)}, but the CLS token joins only at block {cls_block}. Add block "
            f"{cls_block} or a later one to features.blocks, or add mean to features.parts."
        )
    return pieces


def cls_parts(token: Tensor) -> dict[str, Tensor]:
    return {"raw": token, "cls": F.normalize(token, dim=-1)}


def patch_parts(patches: Tensor) -> dict[str, Tensor]:
    """(B, L, D) → (B, D) each. The deviation lacks a factor that the scaling would remove."""
    mean = patches.mean(1)
    deviation = (patches - mean[:, None]).square().sum(1).clamp_min(1e-30).sqrt()
    return {"mean": F.normalize(mean, dim=-1), "std": F.normalize(deviation, dim=-1)}


def stack_views(images: Tensor, views: str) -> Tensor:
    """(B, 3, H, H) → (V · B, 3, H, H), view after view."""
    if views != "one":
        images = torch.cat([images, images.flip(-1)])
    if views == "dihedral":
        images = torch.cat([images, images.flip(-2)])
        images = torch.cat([images, images.transpose(-2, -1)])
    return images

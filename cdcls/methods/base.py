"""What a source-training method can do, and what it is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from cdcls.schema import Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from cdcls.settings import TrialSettings
    from cdcls.training.batches import UnlabelledImages
    from cdcls.training.preparing import Pretrained


@dataclass(frozen=True)
class Setup:
    """The training that a method is about to join."""

    settings: TrialSettings
    device: torch.device
    width: int
    """D, of a token."""
    depth: int
    """The number of blocks."""
    classes: int
    """Of the source. In a study without one there are none, and every batch is empty."""
    styles: int
    """Copies of the source: one, and one more for each of `train.styles`."""
    clusters: list[int] | None
    """Each class's cluster, where the settings ask for clusters."""
    pretrained: Pretrained | None = None
    """A frozen copy of the pretrained model. Call it on images in [0, 1] for their final CLS outputs, (B, D)."""
    unlabelled: UnlabelledImages | None = None
    """For a method that has `unlabelled: true`. Its `draw(count, views)` gives augmented views of so many unlabelled
    images of one target, (views, count, 3, size, size) in [0, 1]."""


class Batch(NamedTuple):
    """One step's images and labels. Change it with `batch._replace(images=...)`."""

    images: Tensor  # (B, 3, size, size) in [0, 1]
    labels: Tensor  # (B,)
    styles: Tensor  # (B,) 0 for the source as it is
    domains: Tensor | None = None  # (B,) each image's row of the domain tokens
    targets: Tensor | None = None  # (B, classes) soft labels, which the cross-entropy then takes in place of `labels`


class LeadingTokens(NamedTuple):
    """The tokens that lead each image's sequence, and what they were made of."""

    tokens: Tensor  # (B, D) in the place of the CLS token
    prompts: Tensor | None  # (B, D) beside it, without a position
    cls_token: Tensor  # (D,)
    domain_tokens: Tensor  # (K, D)


@dataclass(frozen=True)
class Step:
    """What a loss term of your own is given at each training step. Gradients flow through all of it."""

    features: Tensor
    """(B, D) the final CLS outputs."""
    labels: Tensor
    """(B,) the images' source classes."""
    cls_token: Tensor
    """(D,)"""
    domain_tokens: Tensor
    """(K, D); K is 0 without domain tokens."""
    domains: Tensor | None
    """(B,) the row of `domain_tokens` that each image was given."""
    epoch: int
    """Counted from 1."""
    logits: Tensor | None = None
    """(B, classes); under `protonet`, (queries, way) for the episode's queries, class after class."""
    images: Tensor | None = None
    """(B, 3, size, size) in [0, 1], as the model saw them."""
    embed: Callable[[Tensor], Tensor] | None = None
    """Other images in [0, 1], which may be smaller → their final CLS outputs, with gradients. No hook acts on them."""


class Hooks:
    """Every method's base. Each hook does nothing until it is overridden, and none is called in evaluation."""

    replayable = False
    """Whether `lead` and the hooks after it may be recorded once as a CUDA graph, and replayed. They must then draw
    no random numbers, and read what changes within an epoch from their arguments or from tensors changed in place."""
    per_image = False
    """Whether those hooks treat each image by itself and the loss is a mean, so that a batch may be cut up."""
    training_only = False
    """Says that its own parameters, and any PyTorch hooks that it registers, are meant to be dropped at evaluation."""
    loss_name = ""
    loss_weight = 1.0
    _key = ""  # of a user's code: the setting that names it

    def prepare(self, vit: Any) -> None:
        """Freeze parameters of timm's ViT, or register parametrizations on it. Called once, on the CPU.

        A parametrization's parameters learn at the method's rate, and are folded into plain weights for evaluation.
        """

    def optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        """Another optimiser than AdamW, for these parameter groups. Each has its `name`, `lr` and `weight_decay`."""
        return None

    def begin_epoch(self, epoch: int) -> None:
        """Called before each epoch, counted from 1. The global random generators have just been seeded for it."""

    def batch(self, batch: Batch) -> Batch:
        """Change the whole augmented batch. Called once a step."""
        return batch

    def lead(self, lead: LeadingTokens, batch: Batch) -> LeadingTokens:
        return lead

    def tokens(self, x: Tensor) -> Tensor:
        """Change the patch tokens (B, L, D) before the first block. They have their positions. L may change."""
        return x

    def attention(self, block: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Change a block's queries, keys and values, each (B, heads, L, D / heads). Blocks are counted from 1."""
        return queries, keys, values

    def output(self, block: int, x: Tensor) -> Tensor:
        """Change a block's output (B, L, D). From `cls.block` on, the first token is the CLS token."""
        return x

    def loss(self, step: Step) -> Tensor | None:
        """A scalar to add to the cross-entropy."""
        return None

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds of the method, by name."""
        return {}

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        """What learns, under the names of its settings' `learning_rates`."""
        return {}

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Hooks, hook)


class MethodSettings(Settings):
    """A group of a trial's settings that belongs to a method. The controls have its defaults."""

    def build(self, setup: Setup) -> Hooks | None:
        """The method, unless these settings switch it off."""
        return None

    def learning_rates(self, lr: float) -> dict[str, float]:
        """The absolute rate of each of its groups of parameters, given `train.lr`."""
        return {}

"""Contrastive training on the targets' unlabelled images, with the loss of SimCLR (Chen et al., 2020)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from cdcls.methods.base import Batch, Hooks, MethodSettings, Setup, Step

if TYPE_CHECKING:
    from torch import Tensor

    from cdcls.settings import TrialSettings


def contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """The cross-entropy of picking out each view's partner among all other views.

    `projections` (2 · B, K) are those of B images' first views, and then those of their second views.
    """
    import torch
    from torch.nn import functional as F

    count, device, unit = len(projections), projections.device, F.normalize(projections, dim=1)
    logits = (unit @ unit.T / temperature).masked_fill(torch.eye(count, dtype=torch.bool, device=device), -torch.inf)
    partners = (torch.arange(count, device=device) + count // 2) % count
    return F.cross_entropy(logits, partners)


class Contrastive(Hooks):
    replayable = True
    loss_name = "contrastive"
    _key = "unlabelled"

    def __init__(self, setup: Setup) -> None:
        import torch
        from torch import nn

        assert setup.unlabelled
        self.settings, self.images = setup.settings.unlabelled, setup.unlabelled
        self.loss_weight = self.settings.weight
        norm = nn.BatchNorm1d(512, track_running_stats=False)  # the head is never evaluated
        self.head = nn.Sequential(nn.Linear(setup.width, 512), norm, nn.ReLU(), nn.Linear(512, 128)).to(setup.device)
        count, size = min(self.settings.batch_size, self.images.smallest_pool), self.images.size
        self.views = torch.zeros(2, count, 3, size, size, device=setup.device)

    def prepare(self, vit: Any) -> None:
        learning = {vit.cls_token, *vit.blocks[-self.settings.blocks :].parameters(), *vit.norm.parameters()}
        for parameter in set(vit.parameters()) - learning:
            parameter.requires_grad_(False)

    def batch(self, batch: Batch) -> Batch:
        self.views.copy_(self.images.draw(self.views.shape[1], views=2))  # in place, for a CUDA graph to see it
        return batch

    def loss(self, step: Step) -> Tensor:
        assert step.embed
        return contrastive_loss(self.head(step.embed(self.views.flatten(0, 1))), self.settings.temperature)

    def state(self) -> dict[str, Tensor]:
        return self.head.state_dict(prefix="unlabelled.", keep_vars=True)

    def parameter_groups(self) -> dict[str, list[Tensor]]:
        return {"unlabelled": list(self.head.parameters())}


class UnlabelledSettings(MethodSettings):
    weight: float = Field(0.0, ge=0)
    """The weight of a contrastive loss on the targets' unlabelled images, beside the source's loss. 0 is off."""
    lr: float = Field(1e-4, gt=0)
    """The backbone's learning rate under that loss, in place of `train.backbone_lr_scale`. Its head has `train.lr`."""
    blocks: int = Field(6, ge=1)
    """So many of the last blocks learn, and the others are frozen."""
    temperature: float = Field(0.3, gt=0)
    """It divides the cosines between views."""
    batch_size: int = Field(64, ge=2)
    """Images per step, each in two views. A step's images are all of one target."""
    image_size: int | None = Field(None, ge=2)
    """The views' side in pixels, if that is less than the backbone's. Small views are far cheaper to train on."""
    steps: int = Field(20, ge=1)
    """The steps of an epoch in a study without a source, however many images there are."""

    def build(self, setup: Setup) -> Contrastive | None:
        return Contrastive(setup) if self.weight else None

    def learning_rates(self, lr: float) -> dict[str, float]:
        return {"unlabelled": lr} if self.weight else {}

    def inert(self, trial: TrialSettings) -> set[str]:
        inert = set() if self.weight else {"lr", "blocks", "temperature", "batch_size"}
        return inert if trial.trains_on_unlabelled else inert | {"image_size", "steps"}

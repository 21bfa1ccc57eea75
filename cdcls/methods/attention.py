"""Attention temperature (NeurIPS 2024): blocks are chosen at random to attend to all tokens alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from cdcls.methods.base import Batch, Hooks, MethodSettings, Setup

if TYPE_CHECKING:
    from torch import Tensor

    from cdcls.settings import TrialSettings


class AttentionTemperature(Hooks):
    replayable = per_image = True

    def __init__(self, settings: AttentionSettings, setup: Setup) -> None:
        import torch

        self.settings, self.gates = settings, torch.ones(setup.depth, device=setup.device)

    def begin_epoch(self, epoch: int) -> None:
        self.gates.bernoulli_(1 - self.settings.drop)

    def batch(self, batch: Batch) -> Batch:
        if self.settings.redraw == "step":
            self.gates.bernoulli_(1 - self.settings.drop)
        return batch

    def attention(self, block: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scaling the queries scales the logits, and keeps attention fused."""
        return queries * self.gates[block - 1], keys, values


class AttentionSettings(MethodSettings):
    drop: float = Field(0.0, ge=0, le=1)
    """The probability that a block's attention logits are multiplied by 0, so that every token gets the mean of all
    values. 0 is off; its paper has 0.8."""
    redraw: Literal["epoch", "step"] = "epoch"
    """How often the blocks draw again. Its paper has `epoch`; `step` is for short trainings."""

    def build(self, setup: Setup) -> AttentionTemperature | None:
        return AttentionTemperature(self, setup) if self.drop else None

    def inert(self, trial: TrialSettings) -> set[str]:
        return set() if self.drop else {"redraw"}

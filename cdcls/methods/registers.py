"""Random registers (REAP, ICML 2025): noise takes the place of some patch tokens, and more noise is appended."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from cdcls.methods.base import Hooks, MethodSettings, Setup

if TYPE_CHECKING:
    from torch import Tensor

    from cdcls.settings import TrialSettings


class RandomRegisters(Hooks):
    per_image = True

    def __init__(self, settings: RegisterSettings) -> None:
        self.settings = settings

    def tokens(self, x: Tensor) -> Tensor:
        import torch

        images, patches, width = x.shape
        noise = self.settings.std * torch.randn(images, patches + self.settings.count, width, device=x.device)
        ranks = torch.rand(images, patches, 1, device=x.device).argsort(1)
        replaced = ranks < round(self.settings.replace_ * patches)
        return torch.cat([torch.where(replaced, noise[:, :patches], x), noise[:, patches:]], dim=1)


class RegisterSettings(MethodSettings):
    count: int = Field(0, ge=0, le=1024)
    """Noise tokens that are appended to each image's, without positions. Its paper has 16."""
    replace_: float = Field(0.0, ge=0, le=1, alias="replace")
    """The share of each image's patch tokens that become noise. Its paper has 0.7. It chooses clusters of similar
    patches; here the choice is uniform."""
    std: float = Field(0.1, ge=0)
    """Standard deviation of the noise."""

    def build(self, setup: Setup) -> RandomRegisters | None:
        return RandomRegisters(self) if self.count or self.replace_ else None

    def inert(self, trial: TrialSettings) -> set[str]:
        return set() if self.count or self.replace_ else {"std"}

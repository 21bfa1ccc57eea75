"""The one door to the adaptation methods, for episodes and for a user's own support set alike."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from cdcls.fewshot.finetune import fit_head, fit_tokens, head_logits
from cdcls.fewshot.prototypes import prototype_logits
from cdcls.fewshot.transductive import transductive_logits
from cdcls.model import Encoder
from cdcls.settings import AdaptSettings


@dataclass(eq=False)
class Adapted:
    """A batch of E classifiers."""

    adapt: AdaptSettings
    support: Tensor  # (E, S, D); empty where the method has no more use for it
    targets: Tensor  # (S, W) one-hot
    head: Tensor | None = None  # (E, W, D)
    tokens: Tensor | None = None  # (E, D) the CLS token that each episode's queries are to be embedded with

    @classmethod
    def to_features(cls, support: Tensor, targets: Tensor, adapt: AdaptSettings) -> Self:
        return cls(adapt, support, targets, fit_head(support, targets, adapt) if adapt.method == "finetune" else None)

    @classmethod
    def to_pixels(cls, encoder: Encoder, pixels: np.ndarray, targets: Tensor, adapt: AdaptSettings) -> Self:
        """For methods that train tokens. `pixels` are (E · S, size, size, 3), episode after episode."""
        head, tokens = fit_tokens(encoder, encoder.module.prepare(pixels), targets, adapt)
        if adapt.method == "finetune" and adapt.normalize == "none":  # only the head is asked
            return cls(adapt, head[:, :0], targets, head, tokens)
        support = encoder.features(pixels, tokens=tokens.repeat_interleave(len(targets), dim=0))
        return cls(adapt, support.view(len(tokens), len(targets), -1), targets, head, tokens)

    def logits(self, query: Tensor) -> Tensor:
        """(E, Q, D) → (E, Q, W)"""
        if self.adapt.method == "transductive":
            return transductive_logits(self.support, self.targets, query)
        if self.head is not None:
            return head_logits(self.head, self.support, query, self.adapt)
        return prototype_logits(self.support, self.targets, query, centre=self.adapt.normalize == "center")

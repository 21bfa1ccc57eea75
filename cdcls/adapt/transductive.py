"""Prototypes refined with softly labelled queries. The paper does not define its version; this one is ours."""

from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.finetune import TOKEN_SETTINGS, Finetune
from cdcls.adapt.prototypes import SHARPNESS, centred

ROUNDS = 10


class Transductive(Finetune):
    """Refined prototypes. If it finetunes, it keeps only the change to the token."""

    transductive, geometric = True, False

    def fit(self, support: Tensor, targets: Tensor) -> None:
        self.support, self.targets = support, targets

    def logits(self, query: Tensor) -> Tensor:
        support, query = centred(self.support, query), centred(query, query)
        labelled = self.targets.T @ support  # (E, W, D) sums; only their directions count
        logits = SHARPNESS * query @ F.normalize(labelled, dim=-1).mT
        for _ in range(ROUNDS):
            prototypes = F.normalize(labelled + logits.softmax(-1).mT @ query, dim=-1)
            logits = SHARPNESS * query @ prototypes.mT
        return logits

    @property
    def reads_support(self) -> bool:
        return True

    def inert(self) -> set[str]:
        return super().inert() if self.trains_tokens else {"normalize", "steps", "lr", *TOKEN_SETTINGS}

"""Prototypes refined with softly labelled queries. The paper does not define its version; this one is ours."""

from torch import Tensor
from torch.nn import functional as F

from cdcls.fewshot.prototypes import SHARPNESS, centred

ROUNDS = 10


def transductive_logits(support: Tensor, targets: Tensor, query: Tensor) -> Tensor:
    support, query = centred(support, query), centred(query, query)
    labelled = targets.T @ support  # (E, W, D) sums; only their directions count
    logits = SHARPNESS * query @ F.normalize(labelled, dim=-1).mT
    for _ in range(ROUNDS):
        prototypes = F.normalize(labelled + logits.softmax(-1).mT @ query, dim=-1)
        logits = SHARPNESS * query @ prototypes.mT
    return logits

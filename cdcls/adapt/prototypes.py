"""Nearest class mean."""

from torch import Tensor
from torch.nn import functional as F

from cdcls.adapt.base import Head

SHARPNESS = 10.0  # the factor from cosines to logits


def class_means(support: Tensor, targets: Tensor) -> Tensor:
    return (targets / targets.sum(0)).T @ support


def centred(features: Tensor, reference: Tensor) -> Tensor:
    """L2-normalise, subtract the mean of the normalised reference, and normalise again."""
    centre = F.normalize(reference, dim=-1).mean(-2, keepdim=True)
    return F.normalize(F.normalize(features, dim=-1) - centre, dim=-1)


class Prototypes(Head):
    geometric = True

    def __init__(self, normalize: str) -> None:
        self.normalize = normalize

    def logits(self, query: Tensor) -> Tensor:
        """Minus the squared distances, up to a constant per query, and scaled as cosines would be."""
        support = self.support
        if self.normalize == "center":
            support, query = centred(support, support), centred(query, support)
        means = class_means(support, self.targets)
        # Measured from the prototypes' middle, the two terms below are small, and do not cancel in fp32.
        offsets = means - means.mean(1, keepdim=True)
        closeness = offsets @ query.mT - (offsets * (means - offsets / 2)).sum(-1, keepdim=True)
        scale = SHARPNESS / means.square().sum(-1).mean(1).clamp_min(1e-12)
        return closeness.mT * scale[:, None, None]

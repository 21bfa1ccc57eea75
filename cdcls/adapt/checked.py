"""A head's logits, checked so that a faulty head cannot give a score."""

from torch import Tensor

from cdcls.adapt.base import Head
from cdcls.output_checks import check_finite, check_shape


def checked_logits(head: Head, query: Tensor, way: int, method: str) -> Tensor:
    """`head.logits`, unless they would give arbitrary labels. A class may be ruled out with minus infinity."""
    culprit, logits = f"adapt.method {method}: logits", head.logits(query)
    check_shape(culprit, logits, (*query.shape[:2], way))
    check_finite(culprit, logits.amax(-1))
    return logits

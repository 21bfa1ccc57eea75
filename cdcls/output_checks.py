"""Checking the shape and values that a head or a hook returns, so that an error names the code at fault."""

from typing import TYPE_CHECKING

from torch import Tensor

from cdcls.errors import WrongReturnError

if TYPE_CHECKING:
    from cdcls.adapt.base import Head

Shape = tuple[int | None, ...]  # None stands for any length


def check_shape(culprit: str, returned: object, shape: Shape) -> None:
    wanted = "(" + ", ".join("any" if length is None else str(length) for length in shape) + ")"
    if not isinstance(returned, Tensor):
        raise WrongReturnError(f"{culprit} returned {describe(returned)}. Return a tensor of shape {wanted}.")
    same_rank = returned.ndim == len(shape)
    if not same_rank or any(length not in (None, found) for length, found in zip(shape, returned.shape, strict=True)):
        raise WrongReturnError(f"{culprit} returned {describe(returned)}. Return the shape {wanted}.")


def check_finite(culprit: str, returned: Tensor) -> None:
    """Raise if a result holds NaN or infinity. On a GPU this waits for the result."""
    if not returned.isfinite().all():
        raise FloatingPointError(
            f"{culprit} returned NaN or infinite values; check it for a division by zero, a log of zero or an overflow"
        )


def describe(returned: object) -> str:
    if isinstance(returned, Tensor):
        return f"a tensor of shape {tuple(returned.shape)}"
    return "None" if returned is None else f"an object of type {type(returned).__name__}"


# A head's logits, checked so that a faulty head cannot give a score.


def checked_logits(head: "Head", query: Tensor, way: int, method: str) -> Tensor:
    """`head.logits`, unless they would give arbitrary labels. A class may be ruled out with minus infinity."""
    culprit, logits = f"adapt.method {method}: logits", head.logits(query)
    check_shape(culprit, logits, (*query.shape[:2], way))
    check_finite(culprit, logits.amax(-1))
    return logits

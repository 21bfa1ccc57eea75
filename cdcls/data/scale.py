"""From pixels of more than eight bits to eight, by one scale for a whole dataset."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from cdcls.schema import Settings

Kind: TypeAlias = Literal["integer", "float"]
Span: TypeAlias = tuple[float, float]  # the values that become black and white

SIXTEEN_BIT_RULE = "scaled from the fewest of 8, 10, 12 or 16 bits that hold the image's brightest pixel"


class Levels(NamedTuple):
    """The range that one image uses."""

    kind: Kind
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """The range of the values, less a thousandth at each end, so that a hot or a dead pixel does not count."""
        finite = values[np.isfinite(values)]
        if not finite.size:
            return cls(_kind(values), 0, 0)
        low, high = np.quantile(finite, 0.001, method="higher"), np.quantile(finite, 0.999, method="lower")
        return cls(_kind(values), *sorted([float(low), float(high)]))


class Scale(Settings):
    spans: dict[Kind, Span] = {}
    """Pixels of a kind that has no span are scaled image by image."""
    fixed: bool = False
    """It was prescribed, so no measurement replaces it."""

    @classmethod
    def of(cls, levels: Iterable[Levels]) -> Self:
        used: dict[Kind, Span] = {}
        for kind, low, high in levels:
            lowest, highest = used.get(kind, (low, high))
            used[kind] = min(low, lowest), max(high, highest)
        return cls(spans={kind: _span(*used[kind]) for kind in sorted(used)})

    def following(self, model: "Scale") -> "Scale":
        """The scale for these data under a model: the model's own, unless that would clip or flatten them."""
        if self.fixed or model.fixed:
            return self if self.fixed else model
        misfits = {kind: span for kind, span in self.spans.items() if not _suits(model.spans.get(kind), span)}
        return Scale(spans=model.spans | misfits)

    def eight_bits(self, values: np.ndarray) -> np.ndarray:
        span = self.spans.get(_kind(values))
        if span is None and values.dtype == np.uint16 and values.ndim == 3:
            return (values >> 8).astype(np.uint8)
        low, high = span or _own_span(values)
        scaled = (values - np.float32(low)) * np.float32(255 / (high - low))
        return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)

    def __str__(self) -> str:
        spans = [f"{kind}s are scaled from {low:g}..{high:g}" for kind, (low, high) in self.spans.items()]
        return ", and ".join(spans) or f"each is {SIXTEEN_BIT_RULE}"


IMAGE_BY_IMAGE = Scale(fixed=True)  # each image is scaled by its own range


def is_unsigned_16(values: np.ndarray) -> bool:
    return _kind(values) == "integer" and values.min() >= 0 and values.max() < 2**16


def _kind(values: np.ndarray) -> Kind:
    return "float" if values.dtype.kind == "f" else "integer"


def _span(low: float, high: float) -> Span:
    """The values that become black and white.

    From 0 to 1 or to the top of the fewest bits, which leaves room for new images, unless that wastes contrast.
    """
    top = 1 if high <= 1 else 2 ** max(8, math.ceil(math.log2(high + 1))) - 1
    return (low, high) if low < high and (low < 0 or high - low < top / 4) else (0, top)


def _own_span(values: np.ndarray) -> Span:
    if is_unsigned_16(values):
        return 0, next(2**bits - 1 for bits in (8, 10, 12, 16) if int(values.max()) < 2**bits)
    return _span(*Levels.of(values)[1:])


def _suits(span: Span | None, needed: Span) -> bool:
    if span is None:
        return False
    return span[0] <= needed[0] and needed[1] <= span[1] and span[1] - span[0] <= 8 * (needed[1] - needed[0])

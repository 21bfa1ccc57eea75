"""From pixels of more than eight bits to eight, by one scale for a whole dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from cdcls.schema import Settings

Kind: TypeAlias = str  # "integer", "float", or a depth of DicomPixels, such as "12-bit DICOM"
Window: TypeAlias = tuple[float, float]  # the values that a DICOM file asks a viewer to show
# The values that become black and white, and perhaps a window between them, which gets most of the greys.
Span: TypeAlias = tuple[float, float] | tuple[float, float, float, float]

_WINDOW_GREYS = (32, 223)  # so what lies outside a window is still seen


class DicomPixels(np.ndarray):
    bits: int | None = None  # of pixels that have no unit. Only those of the same depth can share a scale
    window: Window | None = None


class Levels(NamedTuple):
    """The range that one image uses."""

    kind: Kind
    low: float
    high: float
    window: Window | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """The range of the values, less a thousandth at each end, so that a hot or a dead pixel does not count."""
        visible = values[values[..., 3] > 0, :3] if has_alpha(values) else np.asarray(values)
        finite = visible[np.isfinite(visible)]
        if not finite.size:
            return cls(_kind(values), 0, 0)
        low, high = np.quantile(finite, 0.001, method="higher"), np.quantile(finite, 0.999, method="lower")
        window = values.window if isinstance(values, DicomPixels) else None
        return cls(_kind(values), float(min(low, high)), float(max(low, high)), window)


class Scale(Settings):
    spans: dict[Kind, Span] = {}
    """Pixels of a kind that has no span are scaled image by image."""
    fixed: bool = False
    """It was prescribed, so no measurement replaces it."""

    @classmethod
    def of(cls, levels: Iterable[Levels]) -> Self:
        by_kind = defaultdict(list)
        for each in levels:
            by_kind[each.kind].append(each)
        return cls(spans={kind: _shared_span(by_kind[kind]) for kind in sorted(by_kind)})

    def following(self, model: "Scale") -> "Scale":
        """The scale for these data under a model: the model's own, unless that would clip or flatten them."""
        if self.fixed or model.fixed:
            return self if self.fixed else model
        spans = dict(model.spans)
        for kind, needed in self.spans.items():
            offered = model.span_of(kind)
            spans[kind] = offered if offered and _suits(offered, needed) else needed
        return Scale(spans=spans)

    def span_of(self, kind: Kind) -> Span | None:
        """The span of a kind of pixels. A scale that knows no DICOM depths takes DICOM pixels for floats."""
        knows_depths = any(plain_kind(known) != known for known in self.spans)
        return self.spans.get(kind if knows_depths else plain_kind(kind))

    def eight_bits(self, values: np.ndarray) -> np.ndarray:
        """The pixels as uint8, laid over white if they have an alpha band."""
        if has_alpha(values):
            shown = opacity(values[..., 3:])
            return np.rint(self.eight_bits(values[..., :3]) * shown + 255 * (1 - shown)).astype(np.uint8)
        span, values = self.span_of(_kind(values)), np.asarray(values)
        if span is None and values.dtype == np.uint16 and values.ndim == 3:
            return (values >> 8).astype(np.uint8)
        low, high, *window = span or _own_span(values)
        if window:
            scaled = np.interp(values, [low, *window, high], [0, *_WINDOW_GREYS, 255])
        else:
            scaled = (values - np.float32(low)) * np.float32(255 / (high - low))
        return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)

    def __str__(self) -> str:
        spans = []
        for kind, (low, high, *window) in self.spans.items():
            stretched = " with {:g} to {:g} as the greys {} to {}".format(*window, *_WINDOW_GREYS) if window else ""
            spans.append(f"{kind}s are read from {low:g} (black) to {high:g} (white){stretched}")
        return (
            ", and ".join(spans)
            or "each is scaled from the fewest of 8, 10, 12 or 16 bits that hold its brightest pixel"
        )


IMAGE_BY_IMAGE = Scale(fixed=True)  # each image is scaled by its own range


def has_alpha(values: np.ndarray) -> bool:
    return values.shape[2:] == (4,)


def opacity(alpha: np.ndarray) -> np.ndarray:
    """An alpha band from 0 to 1. A 12-bit image in a 16-bit file may call either 4095 or 65535 opaque."""
    alpha = np.nan_to_num(alpha)
    return (alpha / np.float32(_top(float(alpha.max())))).clip(0, 1)


def plain_kind(kind: Kind) -> Kind:
    """The kind without a DICOM depth."""
    return "integer" if kind == "integer" else "float"


def _top(high: float) -> int:
    """1, or else the highest value of the fewest bits that hold `high`."""
    return 1 if high <= 1 else 2 ** max(8, math.ceil(math.log2(high + 1))) - 1


def _kind(values: np.ndarray) -> Kind:
    if isinstance(values, DicomPixels) and values.bits:
        return f"{values.bits}-bit DICOM"
    return "float" if values.dtype.kind == "f" else "integer"


def _shared_span(levels: list[Levels]) -> Span:
    """The span that holds all these images, with the window of most of them, if that would get few of its greys."""
    low, high = _span(min(each.low for each in levels), max(each.high for each in levels))
    ((window, count),) = Counter(tuple(each.window or (low, high)) for each in levels).most_common(1)
    start, end = max(window[0], low), min(window[1], high)
    if 2 * count > len(levels) and 0 < end - start < (high - low) / 2:
        return low, high, start, end
    return low, high


def _span(low: float, high: float) -> tuple[float, float]:
    """The values that become black and white.

    From 0 to 1 or to the top of the fewest bits, which leaves room for new images, unless that wastes contrast.
    """
    top = _top(high)
    return (low, high) if low < high and (low < 0 or high - low < top / 4) else (0, top)


def _own_span(values: np.ndarray) -> Span:
    if _kind(values) == "integer" and values.min() >= 0 and values.max() < 2**16:
        return 0, next(2**bits - 1 for bits in (8, 10, 12, 16) if int(values.max()) < 2**bits)
    levels = Levels.of(values)
    return _span(levels.low, levels.high)


def _suits(span: Span, needed: Span) -> bool:
    return span[0] <= needed[0] and needed[1] <= span[1] and span[1] - span[0] <= 8 * (needed[1] - needed[0])

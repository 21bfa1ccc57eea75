"""Settings, scores, durations and folders as short texts, which are the same in every message and view."""

import math
import shlex
from typing import Any

from cdcls.errors import counted, first_few
from search.record import Comparison, Record
from search.study import Axis, Range

CONTROLS = {
    "baseline": "the baseline (ordinary finetuning)",
    "paper": "the paper's CD-CLS",
    "untrained": "the untrained backbone",
    "tuned": "the tuned starting model",
    "neighbours": "the starting model with unlabelled neighbours",
    "export": "the export as it came",
    "prototypes": "the starting model with prototypes",
}
_SHORT = {
    "domains.orth_weight": "λ",
    "domains.count": "domains",
    "domains.lr_scale": "lr_scale",
    "cls.block": "block",
    "train.seed": "seed",
    "cls.init": "init",
    "cls.init_std": "init_std",
    "train.backbone_lr_scale": "backbone_scale",
}


def setting_text(name: str) -> str:
    ambiguous = name in ("adapt.lr", "features.blocks")
    return _SHORT.get(name, name if ambiguous else name.removeprefix("adapt.").removeprefix("features."))


def value_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "+".join(map(str, value)) or "none"
    return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)


def params_text(params: dict[str, Any]) -> str:
    return " ".join(f"{setting_text(name)}={value_text(value)}" for name, value in params.items())


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def score_text(score: float | None) -> str:
    return "" if score is None else f"{score:.2f}"


def axis_text(axis: Axis) -> str:
    if not isinstance(axis, Range):
        return first_few(map(value_text, axis), 12)
    span = f"{value_text(axis.low)} to {value_text(axis.high)}"
    if axis.step:
        return f"{span}, in steps of {value_text(axis.step)}"
    return f"{span}, logarithmic" if axis.log else span


def seeds_text(least: int, most: int) -> str:
    return f"{least} to {most} seeds" if most > least else counted(least, "seed")


def difference_text(comparison: Comparison) -> str:
    """Such as "+1.20 (+0.33 to +2.07)". The interval's level is named unless it is 95%."""
    if comparison.low is None:
        return f"{comparison.difference:+.2f}"
    level = "" if level_text(comparison) == "95%" else f"{level_text(comparison)}: "
    return f"{comparison.difference:+.2f} ({level}{comparison.low:+.2f} to {comparison.high:+.2f})"


def level_text(comparison: Comparison) -> str:
    """95%, or more where the interval is corrected for the number of comparisons."""
    return f"{math.floor(round(1e4 * comparison.level, 6)) / 100:g}%"


def folder_text(record: Record) -> str:
    """The study's folder as one word of a command."""
    return shlex.quote(record.address)

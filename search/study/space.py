"""The axes of a search: ranges and lists of choices."""

import math
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

from pydantic import model_validator

from cdcls.errors import InputError, suggest
from cdcls.schema import Settings
from cdcls.settings import TrialSettings


class Range(Settings):
    low: int | float
    """The smallest value. The setting's type decides whether the range is of integers."""
    high: int | float
    """The largest value."""
    log: bool = False
    """Sample evenly on a logarithmic scale."""
    step: int | float | None = None
    """Take only `low`, `low + step`, and so on up to `high`."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"the range from {self.low} to {self.high} is empty. Make low the smaller.")
        if self.log and self.low <= 0:
            raise ValueError(f"a logarithmic range cannot start at {self.low}. Make low positive.")
        if self.step is not None and (self.log or self.step <= 0):
            raise ValueError(
                f"step is {self.step}. A step has to be positive, and cannot go with `log: true`. Change the range, "
                "or give a list of choices."
            )
        return self

    def position(self, value: object) -> float:
        """From 0 at the low end to 1 at the high end, on the range's own scale; 0.5 where that means nothing."""
        if not isinstance(value, int | float) or (self.log and value <= 0) or self.low == self.high:
            return 0.5
        low, high, at = (math.log(x) if self.log else x for x in (self.low, self.high, value))
        return (at - low) / (high - low)


Axis: TypeAlias = Range | list[Any]
Condition: TypeAlias = dict[str, list[Any]]  # dotted setting → the values under which it holds

MOST_CHOICES = 2000


def read_axis(name: str, given: Any, trial: TrialSettings, section: str) -> Axis:
    """An axis of `space` or `tune`, with each value as the setting's own type."""

    def typed(value: Any) -> Any:
        result = trial.replace({name: value}, section).dotted()[name]
        return float(result) if isinstance(known.get(name), float) and isinstance(result, int) else result

    known, is_option = trial.dotted(), name.rpartition(".")[0].endswith(".options")
    if name not in known and not is_option:
        raise InputError(f"{section}: unknown setting {name!r}. {suggest(name, known)}")
    if isinstance(given, list) and given:
        if len(given) > MOST_CHOICES:
            raise InputError(
                f"{section}.{name} has {len(given):,} choices. Keep at most {MOST_CHOICES:,}. Under `space`, you can "
                "give a range instead."
            )
        return list({repr(value): value for value in map(typed, given)}.values())
    if section != "space":
        raise InputError(f"{section}.{name} is {given!r}. Give a list of one or more choices.")
    if not isinstance(given, dict | Range):
        raise InputError(f"space.{name} is {given!r}. Give a list of one or more choices, or {{low: …, high: …}}.")
    if name not in known:
        raise InputError(
            f"space.{name} is a range, but it is not known whether it takes whole numbers. Give {name} a value under "
            "`trial` too, such as 1 or 1.0."
        )
    numeric = type(known[name]) in (int, float) or name in ("domains.count", "cls.seed")
    if not numeric or name.startswith("backbone."):
        raise InputError(f"space.{name} cannot be a range. Give a list of choices.")
    span = Range.parse(given, f"space.{name}")
    low, high = typed(span.low), typed(span.high)
    if is_option and any(isinstance(number, float) for number in (low, high, span.step)):
        low, high = float(low), float(high)  # its fixed value may be written as 0 and mean 0.0
    if span.step is None:
        return Range(low=low, high=high, log=span.log)
    if (step := type(low)(span.step)) != span.step:
        raise InputError(f"space.{name} has the step {span.step}, but takes whole numbers. Give a whole step.")
    steps = math.floor((high - low) / step + 1e-9)
    if isinstance(low, float) and steps >= MOST_CHOICES:
        raise InputError(
            f"space.{name} has {steps:,} steps of {step}, and needs fewer than {MOST_CHOICES:,}. Give a larger "
            "`step`, or leave it out."
        )
    return Range(low=low, high=rounded(low + steps * step), step=step)


def rounded(value: Any) -> Any:
    """The number without its floating-point noise: 0.1 + 0.2 → 0.3."""
    return float(f"{value:.12g}") if isinstance(value, float) else value


def extremes(axis: Axis) -> list[Any]:
    """The values that have to be valid for all of the axis to be."""
    return [axis.low, axis.high] if isinstance(axis, Range) else axis


def every_value(axis: Axis) -> Any:
    """A sequence of the axis's values, or None if it is continuous."""
    if not isinstance(axis, Range):
        return axis
    if isinstance(axis.low, int):
        return range(axis.low, int(axis.high) + 1, int(axis.step or 1))
    if axis.step:
        return [rounded(axis.low + index * axis.step) for index in range(round((axis.high - axis.low) / axis.step) + 1)]
    return [axis.low] if axis.low == axis.high else None


def size(space: Mapping[str, Axis]) -> float:
    return math.prod(math.inf if values is None else len(values) for values in map(every_value, space.values()))


def contains(axis: Axis, value: Any) -> bool:
    if not isinstance(axis, Range):
        return value in axis
    within = isinstance(value, int | float) and axis.low <= value <= axis.high
    return within and (axis.step is None or value in every_value(axis))

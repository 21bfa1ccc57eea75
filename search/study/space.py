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

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"the range from {self.low} to {self.high} is empty. Make low the smaller.")
        if self.log and self.low <= 0:
            raise ValueError(f"a logarithmic range cannot start at {self.low}. Make low positive.")
        return self

    def position(self, value: object) -> float:
        """From 0 at the low end to 1 at the high end, on the range's own scale; 0.5 where that means nothing."""
        if not isinstance(value, int | float) or (self.log and value <= 0) or self.low == self.high:
            return 0.5
        low, high, at = (math.log(x) if self.log else x for x in (self.low, self.high, value))
        return (at - low) / (high - low)


Axis: TypeAlias = Range | list[Any]


def read_axis(name: str, given: Any, trial: TrialSettings, section: str) -> Axis:
    """An axis of `space` or `tune`, with each value as the setting's own type."""

    def typed(value: Any) -> Any:
        result = trial.replace({name: value}, section).dotted()[name]
        return float(result) if isinstance(known.get(name), float) and isinstance(result, int) else result

    known, is_option = trial.dotted(), name.rpartition(".")[0].endswith(".options")
    if name not in known and not is_option:
        raise InputError(f"{section}: unknown setting {name!r}. {suggest(name, known)}")
    if isinstance(given, list) and given:
        values = [typed(value) for value in given]
        return [value for index, value in enumerate(values) if value not in values[:index]]
    if section == "tune":
        raise InputError(f"tune.{name} is {given!r}. Give a list of one or more choices.")
    if not isinstance(given, dict | Range):
        raise InputError(f"space.{name} is {given!r}. Give a list of one or more choices, or {{low: …, high: …}}.")
    if name not in known:
        raise InputError(f"space.{name}: give it a value under `trial` too, whose type the range then takes.")
    numeric = type(known[name]) in (int, float) or name == "domains.count"
    if not numeric or name.startswith("backbone."):
        raise InputError(f"space.{name} cannot be a range. Give a list of choices.")
    if isinstance(given, dict) and "step" in given:
        return read_axis(name, _steps(name, given), trial, section)
    span = Range.parse(given, f"space.{name}")
    return Range(low=typed(span.low), high=typed(span.high), log=span.log)


def _steps(name: str, given: dict[str, Any]) -> list[float]:
    """A range with a step is a short way to write a list."""
    step, span = given["step"], Range.parse({key: given[key] for key in given.keys() - {"step"}}, f"space.{name}")
    if span.log or type(step) not in (int, float) or not 0 < step < math.inf or span.high - span.low > 1000 * step:
        raise InputError(f"space.{name}.step is {step!r}. Give a positive one that makes at most 1,000, and no `log`.")
    count = math.floor((span.high - span.low) / step + 1e-9) + 1
    return [round(span.low + index * step, 12) for index in range(count)]


def extremes(axis: Axis) -> list[Any]:
    """The values that have to be valid for all of the axis to be."""
    return [axis.low, axis.high] if isinstance(axis, Range) else axis


def every_value(axis: Axis) -> Any:
    """A sequence of the axis's values, or None if it is continuous."""
    if not isinstance(axis, Range):
        return axis
    if isinstance(axis.low, int):
        return range(axis.low, int(axis.high) + 1)
    return [axis.low] if axis.low == axis.high else None


def size(space: Mapping[str, Axis]) -> float:
    return math.prod(math.inf if values is None else len(values) for values in map(every_value, space.values()))


def contains(axis: Axis, value: Any) -> bool:
    if isinstance(axis, Range):
        return isinstance(value, int | float) and axis.low <= value <= axis.high
    return value in axis

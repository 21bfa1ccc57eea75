"""Sentences on an undecided comparison: what it rules out, and how many seeds or images would settle it."""

import math

from search.record import Comparison, Verdict

_ERRORS_TO_DETECT = 2.8  # standard errors that a difference needs to be found four times in five
_OUT_OF_REACH = 100  # times the images, or seeds


def outlook(comparison: Comparison, verdict: Verdict) -> str:
    low, high = comparison.low, comparison.high
    if low == high:
        return "Both give every query the same label."
    seeds = max(len(verdict.groups[side]) for side in (comparison.name, comparison.against))
    gain, loss = (math.ceil(100 * bound) / 100 for bound in (high, -low))
    return (
        f"That rules out a gain of more than {gain:.2f} points and a loss of more than {loss:.2f}. "
        f"{_what_settles(comparison, seeds)}"
    )


def seeds_to_settle(comparison: Comparison, seeds: int) -> int | None:
    """About how many seeds would settle a comparison that has `seeds` now. None if the images leave them no room."""
    allowed, of_images, of_seeds = _variances(comparison)
    if not of_seeds or of_images >= allowed / 2 or of_images + of_seeds >= _OUT_OF_REACH * allowed:
        return None
    return max(seeds + 2, math.ceil(seeds * of_seeds / (allowed - of_images)))  # few seeds also widen t


def _variances(comparison: Comparison) -> tuple[float, float, float]:
    """The variance at which the difference would be detected, and the present ones of images and of seeds."""
    return (comparison.difference / _ERRORS_TO_DETECT) ** 2, comparison.images_error**2, comparison.seeds_error**2


def _what_settles(comparison: Comparison, seeds: int) -> str:
    """A sentence on the seeds or images that would settle a comparison."""
    allowed, of_images, of_seeds = _variances(comparison)
    if of_images + of_seeds >= _OUT_OF_REACH * allowed:
        return f"A difference this small would take over {_OUT_OF_REACH} times the seeds and images to settle."
    if needed := seeds_to_settle(comparison, seeds):
        return f"If the difference is as measured, about {needed} seeds would settle it."
    times = max(2, math.ceil((of_images + of_seeds) / allowed))
    and_seeds = f", and {times * seeds} seeds," if of_seeds > allowed / 4 else ""
    return f"If the difference is as measured, about {times} times the test images{and_seeds} would settle it."

"""Sentences about scores and comparisons that every kind of study uses."""

import math
from statistics import fmean
from typing import Any

from cdcls.settings import Part
from search.record import Comparison, Trial, Verdict
from search.wording.undecided import outlook


def verdict_text(comparison: Comparison, verdict: Verdict) -> str:
    """Better, worse or undecided, with the interval. An undecided one also says what would settle it."""
    text = f"{comparison.verdict}, {interval_text(comparison)}."
    if comparison.is_open:
        text += f" {outlook(comparison, verdict)}"
    return text


def lead_text(comparison: Comparison) -> str:
    """The words between a comparison's two sides, such as "1.20 points above"."""
    if not comparison.difference:
        return "the same as"
    return f"{abs(comparison.difference):.2f} points {'above' if comparison.difference > 0 else 'below'}"


def certainty_sentence(comparison: Comparison) -> str:
    interval = (
        f"the {level_text(comparison)} interval of the difference, {comparison.low:+.2f} to {comparison.high:+.2f}"
    )
    if comparison.is_open:
        return f"Either of the two could be the better one: {interval}, includes zero."
    return f"That is unlikely to be chance: {interval}, lies {'above' if comparison.low > 0 else 'below'} zero."


def coverage_text(verdict: Verdict | None) -> str:
    """The sources of variation that a verdict's intervals account for."""
    if verdict and verdict.varies_seeds:
        return "the variation between training seeds and between samples of images"
    return "the variation between samples of images"


def uneven_sentences(trials: list[Trial]) -> list[str]:
    """A sentence for each transductive trial, with its score on uneven queries."""
    sentences = []
    for name in dict.fromkeys(trial.name for trial in trials):
        own = [trial for trial in trials if trial.name == name]
        part: Part = "test" if all("test" in trial.results for trial in own) else "select"
        results = [trial.results[part] for trial in own if part in trial.results]
        if uneven := [result.uneven_score for result in results if result.uneven_score is not None]:
            balanced = fmean(result.score for result in results if result.uneven)
            sentences.append(
                f"{name} learns from its queries: on the {'test' if part == 'test' else 'selection'} images it scores "
                f"{balanced:.2f} when they are balanced, and {fmean(uneven):.2f} when they are uneven."
            )
    return sentences


def interval_text(comparison: Comparison) -> str:
    interval = f"{level_text(comparison)} interval {comparison.low:+.2f} to {comparison.high:+.2f}"
    return f"{comparison.difference:+.2f} points ({interval})"


def level_text(comparison: Comparison) -> str:
    """95%, or more where the interval is corrected for the number of comparisons."""
    return f"{math.floor(round(1e4 * comparison.level, 6)) / 100:g}%"


def tuned_values(trial: Trial) -> dict[str, Any]:
    """The values that tuning chose, less those without an effect."""
    return {name: value for name, value in trial.params.items() if name in trial.tune}

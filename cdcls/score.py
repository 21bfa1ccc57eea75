"""A trial's score: its mean accuracy over targets and shots."""

from statistics import fmean

Accuracies = dict[str, dict[int, float]]  # target → shot → percent


def mean_accuracy(accuracies: Accuracies) -> float:
    """The mean over targets and shots, which all count the same."""
    return fmean(value for shots in accuracies.values() for value in shots.values())

"""The one number by which trials are compared."""

from statistics import fmean

Accuracies = dict[str, dict[int, float]]  # target → shot → percent


def mean_accuracy(accuracies: Accuracies) -> float:
    """Every target and shot counts the same."""
    return fmean(value for shots in accuracies.values() for value in shots.values())

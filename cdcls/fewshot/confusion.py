"""Scoring one label per image: accuracy, recall, and an interval for their mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats


def class_balance(labels: np.ndarray) -> np.ndarray:
    """(N,) weights that sum to 1, and to the same in each class."""
    counts = np.bincount(labels)
    return 1 / (np.count_nonzero(counts) * counts[labels])


def scored(truth: np.ndarray, predicted: np.ndarray, units: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Accuracy, recall and confusion, in percent. A class without images has no part in the balanced accuracy."""
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (truth, predicted), 1)
    recall = {classes[label]: 100 * confusion[label, label] / confusion[label].sum() for label in np.unique(truth)}
    low, high = balanced_interval(predicted == truth, truth, units)
    return {
        "balanced_accuracy": float(np.mean(list(recall.values()))),
        "low": 100 * low,
        "high": 100 * high,
        "accuracy": 100 * float(np.mean(predicted == truth)),
        "images": len(truth),
        "classes": len(classes),
        "labels": list(classes),
        "recall": recall,
        "confusion": confusion.tolist(),
    }


def balanced_interval(right: np.ndarray, labels: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, for the number of independent images that these are worth.

    That is at most what the class weights leave of the images, and at least what they leave of the units. In between
    it follows from how much the units differ, after Korn and Graubard.
    """
    weights, units = class_balance(labels), np.unique(units, return_inverse=True)[1]
    mean, count = float(np.average(right, weights=weights)), units.max() + 1
    size, most = 1 / np.square(np.bincount(units, weights)).sum(), 1 / np.square(weights).sum()
    variance = np.square(np.bincount(units, weights * (right - mean))).sum()
    if count > 1 and variance > 0:
        few_units = (count - 1) / count * (stats.norm.ppf(0.975) / stats.t.ppf(0.975, count - 1)) ** 2
        size = np.clip(few_units * mean * (1 - mean) / variance, size, most)
    hits, misses = size * mean, size * (1 - mean)
    low = stats.beta.ppf(0.025, hits, misses + 1) if right.any() else 0
    high = stats.beta.ppf(0.975, hits + 1, misses) if not right.all() else 1
    return float(low), float(high)

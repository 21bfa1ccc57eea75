"""From held-out logits to probabilities: one factor for all classes, so that no label changes."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from cdcls.fewshot.confusion import class_balance

_LOG_FACTORS = (-4, 9)


def calibration_factor(logits: np.ndarray, labels: np.ndarray) -> float:
    """The inverse temperature for these held-out logits.

    It minimises the cross-entropy, with classes weighted equally.

    N images without an error do not prove certainty. As in Platt's scaling, the targets are therefore softened by what
    one more image could have shown, which also keeps the factor finite.
    """
    weights, way = class_balance(labels), logits.shape[1]
    doubt = 1 / (1 / (weights @ weights) + 2)
    targets = np.where(labels[:, None] == np.arange(way), 1 - doubt, doubt / (way - 1)) * weights[:, None]

    def loss(log_factor: float) -> float:
        return -(targets * log_softmax(np.exp(log_factor) * logits, axis=1)).sum()

    return float(np.exp(minimize_scalar(loss, bounds=_LOG_FACTORS, options={"xatol": 1e-2}).x))


def calibrated_brier(logits: np.ndarray, labels: np.ndarray) -> float:
    """The Brier score after calibration. It has less noise than accuracy, and a wrong label costs it little."""
    errors = softmax(calibration_factor(logits, labels) * logits, axis=1)
    errors[np.arange(len(labels)), labels] -= 1
    return float(class_balance(labels) @ np.square(errors).sum(1))

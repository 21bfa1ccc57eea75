"""Evaluating a classifier that labels each image once: one from `cdcls fit`, or one fitted on a fixed support set."""

import logging
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from cdcls.data import Dataset
from cdcls.digests import digest
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot.classifier import FewShotClassifier
from cdcls.fewshot.confusion import scored
from cdcls.model import Classifier, Encoder

log = logging.getLogger(__name__)


def fit_support(encoder: Encoder, support: Dataset, method: str | None) -> FewShotClassifier:
    """A classifier fitted on all of `support`. Its probabilities are in the order of `support.classes`."""
    return FewShotClassifier(encoder.scaled_for(support.scale), method=method).fit(support.paths, support.labels)


def group_digests(dataset: Dataset, rows: Iterable[int]) -> set[str]:
    return {digest(dataset.groups[row]) for row in rows if dataset.groups[row] is not None}


def evaluate_labels(
    classifier: Classifier | FewShotClassifier,
    classes: list[str],
    test: Dataset,
    rows: np.ndarray,
    seen_images: Set[str],
    seen_groups: Set[str],
) -> dict[str, Any]:
    """The accuracy on some rows of `test`. What the classifier has seen is given by digests, and gets a warning."""
    names = [test.classes[label] for label in test.labels[rows]]
    if unknown := sorted(set(names) - set(classes)):
        raise InputError(
            f"{test.spec.path} has classes that the classifier has no example of: {first_few(map(repr, unknown))}. "
            "Add examples of them, or spell the labels alike."
        )
    images = [test.paths[row] for row in rows if test.digests[row] in seen_images]
    groups = sorted(str(group) for group in {test.groups[row] for row in rows} if digest(group) in seen_groups)
    for shared, noun in ((images, "test image"), (groups, "test group")):
        if shared:
            some = f"{counted(len(shared), noun)} ({first_few(shared, 3)})"
            log.warning("The classifier was fitted on %s, which flatters the result. Leave those out of --data.", some)

    truth = np.array([classes.index(name) for name in names])
    given = classifier.predict_proba([test.paths[row] for row in rows]).argmax(1)
    return scored(truth, given, test.units[rows], classes) | {"shared_images": len(images)}

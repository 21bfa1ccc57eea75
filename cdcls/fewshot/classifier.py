"""A few-shot classifier in the style of scikit-learn."""

import copy
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cdcls.adapt import make_head
from cdcls.data import Dataset, ImageLike
from cdcls.data.images import measure_scale, several
from cdcls.errors import InputError, first_few
from cdcls.fewshot.evaluate_model import Admitted, with_neighbours
from cdcls.fewshot.evaluation import refuse_neighbours_with_tokens
from cdcls.fewshot.intervals import scored
from cdcls.model import Classifier, Encoder, load
from cdcls.output_checks import checked_logits
from cdcls.schema import flatten
from cdcls.settings import AdaptSettings

log = logging.getLogger(__name__)


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Labels images from a few examples of each class. Classes may have unequal numbers of examples.

    `model` is an `Encoder`, or anything that `cdcls.load` takes. The other arguments are the `adapt.*`
    settings; those left at None are the ones that the model was exported with. A transductive head, whose label
    for an image depends on the other images, is used only if `method` names it. `neighbours` is `features.neighbours`.
    """

    def __init__(
        self,
        model: Encoder | str | os.PathLike[str],
        *,
        method: str | None = None,
        normalize: str | None = None,
        cls: str | None = None,
        steps: int | None = None,
        lr: float | None = None,
        cls_lr: float | None = None,
        orth_weight: float | None = None,
        penalty: float | None = None,
        standardize: bool | None = None,
        options: dict[str, Any] | None = None,
        neighbours: int | None = None,
    ) -> None:
        self.model, self.method, self.normalize, self.cls = model, method, normalize, cls
        self.steps, self.lr, self.cls_lr, self.orth_weight = steps, lr, cls_lr, orth_weight
        self.penalty, self.standardize, self.options, self.neighbours = penalty, standardize, options, neighbours

    def fit(
        self, support: Iterable[ImageLike], labels: Iterable[Any], unlabelled: Iterable[ImageLike] | None = None
    ) -> Self:
        """`support` holds paths, PIL images or uint8 arrays, and so does `unlabelled`, a pool for the neighbours.

        The model that was passed in does not change.
        """
        encoder = self.model if isinstance(self.model, Encoder) else load(self.model)
        support = list(several(support))
        encoder = encoder.scaled_for(measure_scale(support))
        encoder = with_neighbours(encoder, support, unlabelled, self.neighbours)
        given = {name: getattr(self, name) for name in AdaptSettings.model_fields}
        adapt = encoder.adapt.replace(flatten({name: value for name, value in given.items() if value is not None}))
        if self.method is None and make_head(adapt).transductive:
            log.warning(
                "This model's head is %s, which labels an image depending on the other images, so prototypes are "
                "used instead. If you label many images of about equally common classes, name that head with "
                "--method (in Python, `method=`).",
                adapt.method,
            )
            adapt = AdaptSettings(normalize=adapt.normalize)
        refuse_neighbours_with_tokens(encoder.module.features, adapt)
        head = make_head(adapt)
        classes, indices = np.unique(list(labels), return_inverse=True)
        rows = np.array(list(encoder.views(support))) if head.trains_tokens else encoder.embed(support)
        if len(rows) != len(indices) or len(classes) < 2:
            raise InputError(
                f"Got {len(rows)} images and {len(indices)} labels of {len(classes)} classes. "
                "Give one label per image, and two or more classes."
            )
        device = encoder.module.device
        targets = torch.eye(len(classes))[indices].to(device)
        if not head.trains_tokens:
            head.fit(torch.tensor(rows, device=device)[None], targets)
        elif (token := head.fit_tokens(encoder, rows, targets)) is not None:
            encoder = replace(encoder, module=copy.deepcopy(encoder.module))
            encoder.module.token.data.copy_(token)
        self.classes_, self.encoder_, self.adapt_, self.head_ = classes, encoder, adapt, head
        return self

    def predict_proba(self, images: Iterable[ImageLike]) -> np.ndarray:
        """A column per class of `classes_`. The numbers rank the classes, but are not calibrated."""
        check_is_fitted(self)
        query = torch.from_numpy(self.encoder_.embed(images)).to(self.encoder_.module.device)
        if self.head_.transductive and 0 < len(query) < 2 * len(self.classes_):
            raise InputError(
                f"The transductive method learns from the images it labels, and {len(query)} are too few for "
                f"{len(self.classes_)} classes. Give more at once, or use the method prototypes or finetune."
            )
        logits = checked_logits(self.head_, query[None], len(self.classes_), self.adapt_.method)
        return logits[0].softmax(-1).detach().cpu().numpy()

    def predict(self, images: Iterable[ImageLike]) -> np.ndarray:
        probabilities = self.predict_proba(images)
        return self.classes_[probabilities.argmax(1)]


# Evaluating a classifier that labels each image once: one from `cdcls fit`, or one fitted on a fixed support set.


def fit_support(encoder: Encoder, support: Dataset, method: str | None) -> FewShotClassifier:
    """A classifier fitted on all of `support`. Its probabilities are in the order of `support.classes`."""
    settled = replace(encoder.scaled_for(support.scale), pools={})  # it keeps the pool that it has been given
    return FewShotClassifier(settled, method=method).fit(support.paths, support.labels)


def evaluate_labels(
    classifier: Classifier | FewShotClassifier, classes: list[str], admitted: Admitted
) -> dict[str, Any]:
    test, rows = admitted.dataset, admitted.rows
    if unknown := sorted(set(test.classes) - set(classes)):
        raise InputError(
            f"{test.spec.path} has classes that the classifier has no example of: {first_few(map(repr, unknown))}. "
            "Add examples of them, or spell the labels alike."
        )
    names = [test.classes[label] for label in test.labels[rows]]
    if admitted.left_out and (lost := sorted(set(test.classes) - set(names))):
        raise admitted.refusal(f"None is left of {first_few(map(repr, lost))}.")
    truth = np.array([classes.index(name) for name in names])
    given = classifier.predict_proba([test.paths[row] for row in rows]).argmax(1)
    return scored(truth, given, test.units[rows], classes) | {"shared_images": admitted.left_out}

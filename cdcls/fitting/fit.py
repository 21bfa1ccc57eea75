"""From a dataset and a model to a classifier's export, and what is known of its accuracy."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdcls import __version__
from cdcls.data import Dataset
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot import Evaluator, Pool
from cdcls.fewshot.benchmark import choose_rows
from cdcls.fewshot.confusion import class_balance, scored
from cdcls.fewshot.labelling import group_digests
from cdcls.fitting.candidates import features_for
from cdcls.fitting.embedded import Embedded
from cdcls.fitting.unfamiliar import fit_familiarity
from cdcls.fitting.validation import cross_validate
from cdcls.model import Encoder, Export

log = logging.getLogger(__name__)

_LEAST_UNITS = 3  # of a class: one to fit on, one to choose on and one to test on
_MOST_SUSPECTS = 20
_FITTED_ON = "(fit)"  # among an export's splits. It has no fingerprint, since it has no test part


def fit_classifier(
    export: Export, encoder: Encoder, dataset: Dataset, fixed: Mapping[str, Any], seed: int
) -> tuple[Export, dict[str, Any]]:
    """The classifier, and what `cdcls fit --json` prints. `fixed` are the `features.*` that are not to be chosen."""
    rows = usable_rows(dataset)
    splits = {name: split for name, split in export.splits.items() if name != _FITTED_ON}
    choose_rows(dataset, splits, "all")  # warns of images that helped to choose the model
    features = features_for(encoder.module, fixed)
    present, labels = np.unique(dataset.labels[rows], return_inverse=True)
    classes = [dataset.classes[label] for label in present]

    log.info("Embedding %s at %d px", counted(len(rows), "image"), encoder.image_size)
    pieces = Evaluator(encoder).embed(Pool(dataset, rows), list(features.values()))
    images = Embedded({piece: values.cpu() for piece, values in pieces.items()}, labels, dataset.units[rows])
    log.info("Cross-validating")
    fitted = cross_validate(images, list(features), seed)

    familiarity = fit_familiarity(images, fitted.candidate.pieces, seed)

    as_run = {"train.precision": encoder.precision, "backbone.image_size": encoder.image_size}
    settings = export.settings.replace(as_run).model_copy(
        update={"features": features[fitted.candidate.pieces], "adapt": fitted.candidate.adapt}
    )
    chosen = {f"features.{name}": value for name, value in settings.features.dotted().items()}
    chosen |= {f"adapt.{name}": getattr(settings.adapt, name) for name in ("method", "penalty", "standardize")}
    estimate = scored(labels, fitted.predicted, images.units, classes)
    estimate["confidence"] = confidence_table(fitted.probabilities, labels)
    seen = {"digests": [dataset.digests[row] for row in rows]}
    groups = sorted(group_digests(dataset, rows))
    classifier = replace(
        export,
        image_size=encoder.image_size,
        settings=settings,
        scale=dataset.scale,
        classes=classes,
        extras=export.extras | {"fit.weight": fitted.weight, "fit.bias": fitted.bias} | familiarity.extras(),
        scores=estimate,
        origin=export.origin | {"fit": {"cdcls": __version__, "images": len(rows), "seed": seed}},
        splits=splits | {_FITTED_ON: {"fingerprint": None, "select": seen, "groups": groups}},
    )
    doubted = suspects(fitted.probabilities, labels, classes, [dataset.paths[row] for row in rows])
    return classifier, estimate | {"settings": chosen, "image_size": encoder.image_size, "mislabelled": doubted}


def named(export: Export, model: str) -> Export:
    """A plain backbone or checkpoint with the name that it was loaded by. A study's export has its name already."""
    if export.origin:
        return export
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else model
    return replace(export, settings=export.settings.replace({"backbone.name": name}), origin={"backbone": name})


def usable_rows(dataset: Dataset) -> np.ndarray:
    """The images of the classes that are large enough. Others are an error, unless the spec skips them."""
    units = np.bincount(np.unique([dataset.labels, dataset.units], axis=1)[0])
    usable, counts = units >= _LEAST_UNITS, np.bincount(dataset.labels)
    sizes = [f"{unit} of {count} images" if count > unit else unit for unit, count in zip(units, counts, strict=True)]
    small = first_few(f"{dataset.classes[label]} ({sizes[label]})" for label in np.flatnonzero(~usable))
    if small and not (dataset.spec.skip_small_classes and usable.sum() >= 2):
        remedies = ["Add images"]
        if usable.sum() >= 2:
            remedies.append("leave these classes out with --skip-small-classes")
        if dataset.group_count:
            remedies.append("ignore the groups with --group-column none, which flatters the estimate")
        raise InputError(
            f"{dataset.spec.path}: a class needs {_LEAST_UNITS} images, where copies or a group count as one. "
            f"Too small: {small}. {', or '.join(remedies)}."
        )
    if small:
        log.warning("%s: left out the classes %s.", dataset.spec.path, small)
    return np.flatnonzero(usable[dataset.labels])


def confidence_table(probabilities: np.ndarray, labels: np.ndarray) -> list[dict[str, float]]:
    """For some least scores: the share of held-out images that reach it, and their accuracy. Classes weigh the same."""
    weights, right = class_balance(labels), probabilities.argmax(1) == labels
    reaching = {least: np.where(probabilities.max(1) >= least, weights, 0) for least in (0.5, 0.7, 0.9, 0.99)}
    return [
        {"least_score": least, "kept": 100 * kept.sum(), "accuracy": 100 * (kept @ right) / kept.sum()}
        for least, kept in reaching.items()
        if kept.any()
    ]


def suspects(
    probabilities: np.ndarray, labels: np.ndarray, classes: Sequence[str], paths: Sequence[str]
) -> list[dict[str, Any]]:
    """The images that a classifier fitted without them most surely gives another label, the surest first."""
    own, top, given = probabilities[np.arange(len(labels)), labels], probabilities.max(1), probabilities.argmax(1)
    return [
        {"path": paths[row], "label": classes[labels[row]], "predicted": classes[given[row]], "score": top[row]}
        for row in np.argsort(own - top, kind="stable")[:_MOST_SUSPECTS]
        if own[row] < top[row]
    ]

"""From a dataset and a model to a classifier's export, and what is known of its accuracy."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdcls import __version__
from cdcls.data import Dataset
from cdcls.data.copies import NearCopies, find_near_copies
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot.confusion import class_balance, scored
from cdcls.fewshot.evaluate_model import used_row_cautions
from cdcls.fewshot.labelling import group_digests
from cdcls.fitting.candidates import features_for
from cdcls.fitting.embedded import Embedded, embed
from cdcls.fitting.limits import affordable, check_size
from cdcls.fitting.unfamiliar import fit_familiarity
from cdcls.fitting.validation import cross_validate
from cdcls.model import Encoder, Export
from cdcls.model.features import PATCH_PARTS

log = logging.getLogger(__name__)

_LEAST_UNITS = 3  # of a class: one to fit on, one to choose on and one to test on
_MOST_SUSPECTS = 20
_FITTED_ON = "(fit)"  # among an export's splits. It has no fingerprint, since it has no test part


def fit_classifier(
    export: Export, encoder: Encoder, dataset: Dataset, fixed: Mapping[str, Any], seed: int, join_copies: bool = True
) -> tuple[Export, dict[str, Any]]:
    """The classifier, and what `cdcls fit --json` prints. `fixed` are the `features.*` that are not to be chosen."""
    rows = usable_rows(dataset)
    paths = [dataset.paths[row] for row in rows]
    present, labels = np.unique(dataset.labels[rows], return_inverse=True)
    classes = [dataset.classes[label] for label in present]
    check_size(dataset.spec.path, len(rows), len(classes))
    features = affordable(features_for(encoder.module, fixed), len(rows), encoder.module.architecture.width)
    splits = {name: split for name, split in export.splits.items() if name != _FITTED_ON}

    log.info("Embedding %s at %d px", counted(len(rows), "image"), encoder.image_size)
    pieces = embed(replace(encoder, scale=dataset.scale), paths, features)
    deepest = max(pieces, key=lambda piece: (piece.block, piece.part not in PATCH_PARTS))
    copies = find_near_copies(dataset, rows, pieces[deepest].numpy())
    images = Embedded(pieces, labels, copies.units() if join_copies else dataset.units[rows])
    if len(np.unique(images.units)) < _LEAST_UNITS:
        raise InputError(
            f"{dataset.spec.path} has fewer than {_LEAST_UNITS} independent images, because near copies count as one, "
            "and so do the images of a group. Add images of other objects, or use --ignore-near-copies, which "
            "flatters the estimate."
        )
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
    estimate["near_copies"] = sum(map(len, copies.sets()))
    cautions = used_row_cautions(dataset, splits, rows, "all") + copy_cautions(copies, join_copies)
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
    return classifier, estimate | {
        "settings": chosen,
        "image_size": encoder.image_size,
        "mislabelled": suspects(fitted.probabilities, labels, classes, paths),
        "near_copy_sets": copies.paths(),
        "cautions": cautions,
    }


def copy_cautions(copies: NearCopies, joined: bool) -> list[str]:
    """What to know of the near copies that no group covers."""
    dataset, sets = copies.dataset, copies.ungrouped()
    if not sets:
        return []
    if not joined:
        return [f"{copies.described(sets)}. They flatter the estimate. Leave out --ignore-near-copies."]
    cautions = [
        f"{copies.described(sets)}. Each set of them stayed in one fold, so the estimate is for new objects. Photos "
        "of one object from different sides are not recognised as copies. Put those in one group with --group-column "
        "or --group-pattern."
    ]
    objects = _units_per_class(dataset.labels[copies.rows], copies.units())
    if few := [
        f"{dataset.classes[label]} ({count})" for label, count in enumerate(objects) if 0 < count < _LEAST_UNITS
    ]:
        cautions.append(
            f"These classes show fewer than {_LEAST_UNITS} objects, so their recall says little: {first_few(few)}. "
            "Add images of other objects."
        )
    return cautions


def _units_per_class(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique([labels, units], axis=1)[0])


def named(export: Export, model: str) -> Export:
    """A plain backbone or checkpoint with the name that it was loaded by. A study's export has its name already."""
    if export.origin:
        return export
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else model
    return replace(export, settings=export.settings.replace({"backbone.name": name}), origin={"backbone": name})


def usable_rows(dataset: Dataset) -> np.ndarray:
    """The images of the classes that are large enough. Others are an error, unless the spec skips them."""
    units = _units_per_class(dataset.labels, dataset.units)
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
            f"{dataset.spec.path}: a class needs {_LEAST_UNITS} independent images. Identical files count as one, and "
            f"so do the images of a group. Too small: {small}. {', or '.join(remedies)}."
        )
    if small:
        log.warning(
            "%s: left out the classes %s, which have too few images. To keep them, add images.",
            dataset.spec.path,
            small,
        )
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
        {"path": paths[row], "label": classes[labels[row]], "predicted": classes[given[row]], "score": float(top[row])}
        for row in np.argsort(own - top, kind="stable")[:_MOST_SUSPECTS]
        if own[row] < top[row]
    ]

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
from cdcls.data.dataset import joined_by
from cdcls.data.gate import is_met, key_cautions, marks_of
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot.intervals import class_balance, scored
from cdcls.fitting.candidates import Embedded, affordable, check_size, embed, features_for, pools_to_try
from cdcls.fitting.validation import Fitted, cross_validate, fit_familiarity, held_out_labels
from cdcls.model import Encoder, Export
from cdcls.model.card import ClassifierScores, Origin
from cdcls.model.export import StoredPool
from cdcls.model.features import PATCH_PARTS

log = logging.getLogger(__name__)

_LEAST_UNITS = 3  # of a class: one to fit on, one to choose on and one to test on
_MOST_SUSPECTS = 20


def fit_classifier(
    export: Export,
    encoder: Encoder,
    dataset: Dataset,
    fixed: Mapping[str, Any],
    seed: int,
    join_copies: bool = True,
    score_met: bool = False,
    unlabelled: Dataset | None = None,
) -> tuple[Export, dict[str, Any]]:
    """The classifier, and what `cdcls fit --json` prints. `fixed` are the `features.*` that are not to be chosen.

    All images are fitted on. The estimate leaves out the groups that the model has met, unless `score_met`.
    """
    rows = usable_rows(dataset)
    paths = [dataset.paths[row] for row in rows]
    present, labels = np.unique(dataset.labels[rows], return_inverse=True)
    classes = [dataset.classes[label] for label in present]
    check_size(dataset.spec.path, len(rows), len(classes))
    features = affordable(features_for(encoder.module, fixed), len(rows), encoder.module.architecture.width)
    met = is_met(dataset, set() if score_met else export.splits.met)[rows]
    _require_new_images(dataset, rows, met)

    log.info("Embedding %s at %d px", counted(len(rows), "image"), encoder.image_size)
    encoder = replace(encoder, scale=dataset.scale)
    pools = pools_to_try(encoder, paths, features, unlabelled, fixed.get("neighbours"))
    pieces = embed(encoder, paths, features)
    deepest = max(pieces, key=lambda piece: (piece.block, piece.part not in PATCH_PARTS))
    copies = find_near_copies(dataset, rows, pieces[deepest].numpy())
    images = Embedded(pieces, labels, copies.units() if join_copies else dataset.units[rows])
    if len(np.unique(images.units)) < _LEAST_UNITS:
        raise InputError(
            f"{dataset.spec.path} has fewer than {_LEAST_UNITS} independent images, because near copies count as one, "
            "and so do the images of a group. Add images of other objects, or use --ignore-near-copies, which "
            "flatters the estimate."
        )
    fair = ~np.isin(images.units, images.units[met])
    _require_new_images(dataset, rows, ~fair)
    if met.any():
        log.info("The estimate leaves out %s whose groups the model has met.", counted(int((~fair).sum()), "image"))
    log.info("Cross-validating")
    mixed = {images.add_mixed(plain, pool): plain for plain, pool in pools.items()}
    fitted = cross_validate(images, [*(() if fixed.get("neighbours") else features), *mixed], seed)
    plain = mixed.get(fitted.candidate.pieces, fitted.candidate.pieces)
    pool = pools[plain] if fitted.candidate.pieces in mixed else None
    familiarity = fit_familiarity(images, plain, seed)

    as_run = {"train.precision": encoder.precision, "backbone.image_size": encoder.image_size}
    chosen_features = features[plain].replace({"neighbours": pool.count if pool else 0})
    settings = export.settings.replace(as_run).model_copy(
        update={"features": chosen_features, "adapt": fitted.candidate.adapt}
    )
    chosen = {f"features.{name}": value for name, value in settings.features.dotted().items()}
    chosen |= {f"adapt.{name}": getattr(settings.adapt, name) for name in ("method", "penalty", "standardize")}
    estimate = scored(labels[fair], fitted.predicted[fair], images.units[fair], classes)
    if join_copies:
        estimate = with_doubtful_copies(estimate, images, fitted, copies.doubtful, fair, seed)
    estimate |= {"images": len(rows), "left_out": int((~fair).sum())}
    estimate["confidence"] = confidence_table(fitted.probabilities[fair], labels[fair])
    estimate["near_copies"] = sum(map(len, copies.sets()))
    marks = marks_of(dataset, rows) | (marks_of(unlabelled, range(len(unlabelled))) if unlabelled else set())
    classifier = replace(
        export,
        image_size=encoder.image_size,
        settings=settings,
        scale=dataset.scale,
        classes=classes,
        extras=export.extras | {"fit.weight": fitted.weight, "fit.bias": fitted.bias} | familiarity.extras(),
        scores=ClassifierScores(**estimate),
        origin=export.origin.model_copy(update={"fit": {"cdcls": __version__, "images": len(rows), "seed": seed}}),
        splits=export.splits.model_copy(update={"fitted_on": marks}),
        pools={"its kind": StoredPool(pool.tensors())} if pool else {},
    )
    return classifier, estimate | {
        "settings": chosen,
        "image_size": encoder.image_size,
        "mislabelled": suspects(fitted.probabilities, labels, classes, paths),
        "near_copy_sets": copies.paths(),
        "cautions": key_cautions(dataset, export.splits.met) + copy_cautions(copies, join_copies),
    }


def _require_new_images(dataset: Dataset, rows: np.ndarray, met: np.ndarray) -> None:
    if lost := np.setdiff1d(dataset.labels[rows], dataset.labels[rows[~met]]).tolist():
        raise InputError(
            f"{dataset.spec.path}: the model has met {met.sum():,} of the images or their groups, and none is left for "
            f"a fair estimate of {first_few(dataset.classes[label] for label in lost)}. Add images that are new to it. "
            "--part all takes the met ones too, which flatters the estimate."
        )


def with_doubtful_copies(
    estimate: dict[str, Any], images: Embedded, fitted: Fitted, doubtful: np.ndarray, fair: np.ndarray, seed: int
) -> dict[str, Any]:
    """The estimate. If many images cannot be told from copies, its interval reaches down to where they all are."""
    units = joined_by(images.units.tolist(), doubtful.tolist())
    if not _LEAST_UNITS <= len(np.unique(units)) < 0.9 * len(np.unique(images.units)):
        return estimate
    predicted = held_out_labels(replace(images, units=units), fitted.candidate, seed)
    low = scored(images.labels[fair], predicted[fair], units[fair], estimate["labels"])["low"]
    return estimate | {"low": min(estimate["low"], low)}


def copy_cautions(copies: NearCopies, joined: bool) -> list[str]:
    """What to know of the near copies that no group covers."""
    dataset, sets = copies.dataset, copies.ungrouped()
    if not sets:
        return []
    if not joined:
        return [f"{copies.described(sets)}. They flatter the estimate. Leave out --ignore-near-copies."]
    log.info("%s. Each set of them stays in one fold.", copies.described(sets))
    objects = _units_per_class(dataset.labels[copies.rows], copies.units())
    few = [f"{dataset.classes[label]} ({count})" for label, count in enumerate(objects) if 0 < count < _LEAST_UNITS]
    if not few:
        return []
    return [
        f"These classes show fewer than {_LEAST_UNITS} objects, so their recall says little: {first_few(few)}. "
        "Add images of other objects."
    ]


def _units_per_class(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique([labels, units], axis=1)[0])


def named(export: Export, model: str) -> Export:
    """A plain backbone or checkpoint with the name that it was loaded by. A study's export has its name already."""
    if export.origin:
        return export
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else model
    return replace(export, settings=export.settings.replace({"backbone.name": name}), origin=Origin(backbone=name))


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

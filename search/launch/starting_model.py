"""Starting from existing weights: a study's `model:`, and the backbones that an earlier launch stored."""

import os
from typing import Any, NamedTuple

from cdcls.errors import InputError
from cdcls.model import Backbone, load_model
from cdcls.schema import flatten, nest
from cdcls.settings import AFTER_TRAINING, BackboneSettings, TrialSettings
from search.record import Record
from search.record.entries import backbone_key
from search.record.folder import backbone_path
from search.record.formats import has_export_control
from search.record.repair import is_intact
from search.study import Study


class Adopted(NamedTuple):
    study: Study
    backbone: Backbone
    as_exported: dict[str, Any]  # an export's own image size, features and head; empty for a plain backbone


def adopt_model(study: Study, previous: Record | None) -> Adopted:
    """Make the study's `model` a backbone that keeps its own token and trains for no epochs. It brings its image size,
    features and head, except for those that the study sets.
    """
    assert study.model
    if previous and (backbone := stored_backbone(previous, BackboneSettings(name=study.model))):
        recorded, as_exported = previous.manifest.study.trial, previous.manifest.as_exported
        block, size = recorded.cls.block, recorded.backbone.image_size
    else:
        export = load_model(study.model, seed=study.trial.train.seed)
        backbone, block, size = export.backbone, export.block, export.image_size
        as_exported = {key: value for key, value in export.settings.dotted().items() if key.startswith(AFTER_TRAINING)}
        as_exported["backbone.image_size"] = size
        if not export.origin or (previous and not has_export_control(previous.manifest.first_format)):
            as_exported = {}

    said = flatten(study.trial.model_dump(mode="json", exclude_unset=True))
    brought = {key: value for key, value in as_exported.items() if key not in said}
    if said.get("adapt.method", as_exported.get("adapt.method")) != as_exported.get("adapt.method"):
        brought = {key: value for key, value in brought.items() if not key.startswith("adapt.options.")}
    own = {
        "backbone.name": study.model,
        "backbone.image_size": said.get("backbone.image_size", size),
        "cls.init": "pretrained",
        "cls.block": block,
        "domains.count": 0,
        "train.epochs": 0,
    }
    _refuse_changes(study.trial, own)
    return Adopted(study.updated(trial=nest(study.trial.dotted() | brought | own)), backbone, as_exported)


def _refuse_changes(given: TrialSettings, own: dict[str, Any]) -> None:
    defaults = TrialSettings().dotted()
    for key, value in given.dotted().items():
        free = key.startswith(AFTER_TRAINING) or key in ("train.precision", "train.seed", "backbone.name")
        if not free and value not in (defaults.get(key), own.get(key, defaults.get(key))):
            raise InputError(
                f"trial.{key} is {value!r}, but a study with `model` keeps that model as it is. Remove it."
            )


def stored_backbone(previous: Record | None, settings: BackboneSettings) -> Backbone | None:
    """The backbone as an earlier launch stored it, so that a resume needs no download and no weights file."""
    digest = previous and previous.manifest.backbones.get(backbone_key(settings))
    if not previous or not digest or os.path.exists(settings.weights or settings.name):
        return None
    path = backbone_path(previous.folder, digest)
    return Backbone.open(path) if is_intact(path) else None

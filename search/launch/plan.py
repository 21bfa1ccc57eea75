"""From a study to its plan, in a straight line: open the data, fill in the study, check it, and describe it."""

import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cdcls.errors import InputError, first_few
from cdcls.model import Backbone, Export, load_backbone, load_model
from cdcls.model.backbone import Architecture
from cdcls.plugins import code_digests, use_imports
from cdcls.schema import flatten, nest
from cdcls.settings import AFTER_TRAINING, BackboneSettings, TrialSettings
from cdcls.training.preparing import methods_that_lose_parameters
from search.exporting import chosen_trial, export_of
from search.kinds import StudyKind
from search.launch.checks import check_settings, check_targets, check_tune, settings_to_check
from search.launch.datasets import StudyData, open_data
from search.record import Manifest, Record, is_study
from search.record.copies import fetched
from search.record.folder import backbone_path
from search.record.manifest import backbone_key
from search.record.migrate import as_started
from search.record.repair import is_intact
from search.results.cautions import dropped_parameter_cautions, used_image_cautions
from search.study import Range, Study
from search.study.layers import is_declared
from search.study.space import extremes

log = logging.getLogger(__name__)


@dataclass
class Plan:
    """A study that has passed every check, with the data and the weights that it starts from."""

    manifest: Manifest  # of a record that would start now
    data: StudyData
    backbones: dict[str, Backbone]  # by digest


def make_plan(study: Study, kind: type[StudyKind], folder: Path, previous: Record | None) -> Plan:
    """The plan for running `study` in `folder`. `previous` is the record that is there already, if any."""
    study = kind.prepare(study, previous)
    if previous:
        study = as_started(study, previous.manifest.first_format)
    use_imports(study.imports)
    data = open_data(study, previous)
    check_targets(study, kind, data.targets)

    backbones: dict[str, Backbone] = {}
    as_exported: dict[str, Any] = {}
    if data.source:
        study = with_possible_cluster_counts(study, len(data.source.classes))
    elif study.model:
        study, backbone, as_exported = adopt_model(study, previous)
        backbones[backbone_key(study.trial.backbone)] = backbone
    if previous and previous.trials:
        study = with_recorded_values(study, previous.manifest.study)
    study = kind.with_comparable_episodes(study)

    check_tune(study)
    user_code: set[str] = set()
    losing: set[str] = set()
    for where, settings in settings_to_check(study, kind, as_exported):
        key = backbone_key(settings.backbone)
        try:
            if key not in backbones:
                backbones[key] = stored_backbone(previous, settings.backbone) or load_backbone(
                    settings.backbone,
                    seed=study.trial.train.seed,
                    stored=stored_architecture(previous, settings.backbone),
                )
            check_settings(settings, backbones[key], data.source, data.targets)
            classes = len(data.source.classes) if data.source else 0
            losing.update(methods_that_lose_parameters(backbones[key], settings, classes))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        user_code |= settings.own_code()

    manifest = Manifest(
        id=uuid.uuid4().hex,
        name=folder.resolve().name,
        kind=kind.name,
        study=study,
        source=data.source_info,
        targets=data.target_infos,
        inherited_images=len(data.inherited.images),
        met_in_test=data.met_in_test,
        unread_origins=data.inherited.unread,
        as_exported=as_exported,
        dropped_at_evaluation=sorted(losing),
        backbones={key: backbone.digest for key, backbone in backbones.items()},
        code={reference: code_digests(reference) for reference in sorted(user_code)},
    )
    for caution in [*used_image_cautions(manifest), *dropped_parameter_cautions(manifest)]:
        log.warning("%s", caution)
    return Plan(manifest, data, {backbone.digest: backbone for backbone in backbones.values()})


# Filling in what a study file leaves to its data, its model and its earlier launches.


def with_recorded_values(study: Study, recorded: Study) -> Study:
    """The study, in which a fixed setting that has become an axis keeps its old value for the controls."""
    before = recorded.trial.dotted()
    kept = {name: before[name] for name in study.space if name in before and not is_declared(name)}
    return study.updated(trial=study.trial.replace(kept))


def with_possible_cluster_counts(study: Study, classes: int) -> Study:
    def too_many(count: Any) -> bool:
        return isinstance(count, int) and count > classes

    space, axis = dict(study.space), study.space.get("domains.count", [])
    dropped = [count for count in extremes(axis) if too_many(count)]
    if dropped and len(dropped) == len(extremes(axis)):
        raise InputError(
            f"space.domains.count: {first_few(dropped)} all exceed the source's {classes} classes. Add smaller ones."
        )
    if isinstance(axis, Range):
        space["domains.count"] = axis.replace({"high": min(axis.high, classes)})
    elif axis:
        kept = ("classes" if count == classes else count for count in axis if not too_many(count))
        space["domains.count"] = list(dict.fromkeys(kept))
    reference = next(iter(study.arms), None)
    arms = {
        name: arm for name, arm in study.arms.items() if name == reference or not too_many(arm.get("domains.count"))
    }
    if dropped := dropped + [name for name in study.arms if name not in arms]:
        log.warning(
            "domains.count cannot exceed the source's %d classes, so these values or arms are left out: %s. To try "
            "them, use a source with more classes.",
            classes,
            first_few(dropped),
        )
    return study.updated(space=space, arms=arms)


# Starting from existing weights: a study's `model:`, and the backbones that an earlier launch stored.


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
        export = _starting_export(study.model, study.trial.train.seed, previous)
        backbone, block, size = export.backbone, export.block, export.image_size
        as_exported = {key: value for key, value in export.settings.dotted().items() if key.startswith(AFTER_TRAINING)}
        as_exported["backbone.image_size"] = size
        if not export.origin or (previous and previous.trials and not previous.manifest.as_exported):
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


def _starting_export(name: str, seed: int, previous: Record | None) -> Export:
    """A study's folder stands for its best model."""
    if is_study(Path(name)):
        record = Record.open(Path(name))
        return export_of(record, chosen_trial(record))
    return load_model(name, seed=seed, stored=stored_architecture(previous, BackboneSettings(name=name)))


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
    return None if os.path.exists(settings.weights or settings.name) else _stored(previous, settings)


def stored_architecture(previous: Record | None, settings: BackboneSettings) -> Architecture | None:
    """How an earlier launch read the weights file, which is read again to see whether it has changed."""
    backbone = _stored(previous, settings)
    return backbone.architecture if backbone else None


def _stored(previous: Record | None, settings: BackboneSettings) -> Backbone | None:
    if not previous or not (digest := previous.manifest.backbones.get(backbone_key(settings))):
        return None
    path = fetched(backbone_path(previous.folder, digest))
    return Backbone.open(path) if is_intact(path) else None

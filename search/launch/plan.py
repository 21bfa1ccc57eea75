"""From a study to its plan, in a straight line: open the data, fill in the study, check it, and describe it."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdcls.errors import InputError
from cdcls.model import Backbone, load_backbone
from cdcls.plugins import code_digests, use_imports
from cdcls.training.inspection import methods_that_lose_parameters
from search.kinds import StudyKind
from search.launch.checks import check_settings, check_targets, check_tune, settings_to_check
from search.launch.datasets import StudyData, describe_dataset, open_data
from search.launch.filling_in import with_possible_cluster_counts, with_recorded_values
from search.launch.starting_model import adopt_model, stored_backbone
from search.record import Manifest, Record
from search.record.entries import backbone_key
from search.record.formats import FORMAT, with_original_reader
from search.results.cautions import dropped_parameter_cautions, used_image_cautions
from search.study import Study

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
        study = with_original_reader(study, previous.manifest.first_format)
    use_imports(study.imports)
    data = open_data(study, previous)
    check_targets(study, kind, data.targets)

    backbones: dict[str, Backbone] = {}
    as_exported: dict[str, Any] = {}
    if data.source:
        study = with_possible_cluster_counts(study, len(data.source.classes))
    else:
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
                stored = stored_backbone(previous, settings.backbone)
                backbones[key] = stored or load_backbone(settings.backbone, seed=study.trial.train.seed)
            check_settings(settings, backbones[key], data.source, data.targets)
            if data.source:
                losing.update(methods_that_lose_parameters(backbones[key], settings, len(data.source.classes)))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        user_code |= settings.own_code()

    select, test, used = data.digests("select"), data.digests("test"), data.used
    manifest = Manifest(
        first_format=FORMAT,
        id=uuid.uuid4().hex,
        name=folder.resolve().name,
        kind=kind.name,
        study=study,
        source=describe_dataset("source", data.source, study) if data.source else None,
        targets={name: describe_dataset(name, each.dataset, study, each) for name, each in data.targets.items()},
        shared_images=len(select & test),
        source_in_targets={"select": len(used.source & select), "test": len(used.source & test)},
        inherited_images=len(used.inherited),
        inherited_in_test=len((used.inherited - used.source) & test),
        unread_origins=data.unread_origins,
        as_exported=as_exported,
        dropped_at_evaluation=sorted(losing),
        backbones={key: backbone.digest for key, backbone in backbones.items()},
        code={reference: code_digests(reference) for reference in sorted(user_code)},
    )
    for caution in [*used_image_cautions(manifest), *dropped_parameter_cautions(manifest)]:
        log.warning("%s", caution)
    return Plan(manifest, data, {backbone.digest: backbone for backbone in backbones.values()})

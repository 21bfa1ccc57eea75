"""A study set against its data and backbones. Every mistake that can be known beforehand is found here."""

import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cdcls.adapt import make_head
from cdcls.data import Dataset, open_dataset
from cdcls.data.published import seen_in_pretraining
from cdcls.digests import digest
from cdcls.errors import InputError, counted, some, suggest
from cdcls.fewshot import Target, episode_count, split_target
from cdcls.methods.own import check_own
from cdcls.model import Backbone, load_backbone
from cdcls.model.features import pieces_of
from cdcls.plugins import code_digests, use_imports
from cdcls.settings import TrialSettings
from search.launch.adoption import adopt_model, stored_backbone
from search.launch.inheritance import inheritance_of
from search.record import DataFacts, Head, Record
from search.record.entries import FORMAT, StudyKind, backbone_key
from search.record.images import UsedImages
from search.results.cautions import on_spent_images
from search.schedule.design import controls, grid_of
from search.study import Range, Study
from search.study.layers import is_declared
from search.study.space import extremes

log = logging.getLogger(__name__)

MOST_ABLATION_TRIALS = 10_000  # they are all recorded at the start


@dataclass
class Plan:
    head: Head  # of a record that would start now
    source: Dataset | None
    targets: dict[str, Target]
    backbones: dict[str, Backbone]  # by digest
    images: UsedImages


def make_plan(study: Study, kind: StudyKind, folder: Path, previous: Record | None) -> Plan:
    _check_trial_count(study, previous)
    use_imports(study.imports)
    if previous and previous.head.first_format == 1:
        study = study.under_first_rules()
    source = open_dataset(study.source, as_source=True) if study.source else None
    inherited = inheritance_of(study, previous)
    images = UsedImages(set(source.digests if source else ()), inherited.images)
    split_by_seed_alone = previous is not None and previous.head.first_format < 3
    spent = set() if split_by_seed_alone else images.inherited
    targets = {
        name: split_target(open_dataset(spec), spec.role, study.evaluation, spent)
        for name, spec in study.targets.items()
    }
    _check_targets(study, kind, targets)

    backbones: dict[str, Backbone] = {}
    as_exported: dict[str, Any] = {}
    if study.model:
        study, backbone, as_exported = adopt_model(study, previous)
        backbones[backbone_key(study.trial.backbone)] = backbone
    elif source:
        study = _fit_cluster_counts(study, len(source.classes))
    if previous and previous.trials:
        study = _with_recorded_values(study, previous.head.study)
    if kind == "search":
        study = _share_episodes(study)

    _check_tune(study)
    own_code: set[str] = set()
    for where, settings in _variants(study, kind, as_exported):
        try:
            if (key := backbone_key(settings.backbone)) not in backbones:
                backbones[key] = stored_backbone(previous, settings.backbone) or load_backbone(
                    settings.backbone, seed=study.trial.train.seed
                )
            _check_settings(settings, backbones[key], source, targets)
            own_code |= settings.own_code()
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    head = Head(
        first_format=FORMAT,
        id=uuid.uuid4().hex,
        name=folder.resolve().name,
        kind=kind,
        study=study,
        source=_facts("source", source, study) if source else None,
        targets={name: _facts(name, target.dataset, study, target) for name, target in targets.items()},
        shared_images=len(_digests(targets, "select") & _digests(targets, "test")),
        source_in_targets={part: len(images.source & _digests(targets, part)) for part in ("select", "test")},
        inherited_images=len(images.inherited),
        inherited_in_test=len((images.inherited - images.source) & _digests(targets, "test")),
        unread_origins=inherited.unread,
        as_exported=as_exported,
        backbones={key: backbone.digest for key, backbone in backbones.items()},
        code={reference: code_digests(reference) for reference in sorted(own_code)},
    )
    for caution in on_spent_images(head):
        log.warning("%s", caution)
    return Plan(head, source, targets, {backbone.digest: backbone for backbone in backbones.values()}, images)


def _check_trial_count(study: Study, previous: Record | None) -> None:
    count = len(study.arms) * study.most_seeds
    already_recorded = len(previous.trials) if previous else 0
    if count > max(MOST_ABLATION_TRIALS, already_recorded):
        raise InputError(
            f"arms: {len(study.arms):,} arms with {study.most_seeds} seeds are {count:,} trials, and an ablation has "
            f"at most {MOST_ABLATION_TRIALS:,}. Lower seeds or max_seeds, or search among the arms with `space`."
        )


def _check_targets(study: Study, kind: StudyKind, targets: dict[str, Target]) -> None:
    needed = "test" if kind == "ablation" else "select"
    if not _digests(targets, needed):
        job = "An ablation reports on test images" if kind == "ablation" else "A trial is scored on selection images"
        raise InputError(f"targets: {job}, and no target has any. Give one the role split or {needed}.")
    if study.tune and not _digests(targets, "select"):
        raise InputError("tune chooses on selection images, and no target has any. Give one the role split.")
    if kind == "ablation" and study.most_seeds > study.seeds and not _digests(targets, "select"):
        log.warning("No target has selection images to judge the seeds' luck on, so max_seeds adds none.")
    if study.evaluation.disjoint_groups:  # whether the groups leave enough queries shows only in drawing
        for (name, target), shot in product(targets.items(), study.evaluation.shots):
            try:
                for pool in target.pools.values():
                    pool.episodes(study.evaluation, shot)
            except InputError as error:
                raise InputError(f"targets.{name}: {error}") from None


def _with_recorded_values(study: Study, recorded: Study) -> Study:
    """A fixed setting that becomes an axis keeps its value for the controls, and for the day it is fixed again."""
    before = recorded.trial.dotted()
    kept = {name: before[name] for name in study.space if name in before and not is_declared(name)}
    return study.updated(trial=study.trial.replace(kept))


def _fit_cluster_counts(study: Study, classes: int) -> Study:
    def too_many(count: Any) -> bool:
        return isinstance(count, int) and count > classes

    space, axis = dict(study.space), study.space.get("domains.count", [])
    dropped = [count for count in extremes(axis) if too_many(count)]
    if dropped and len(dropped) == len(extremes(axis)):
        raise InputError(
            f"space.domains.count: {some(dropped)} all exceed the source's {classes} classes. Add smaller ones."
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
        log.warning("Dropped the cluster counts above the source's %d classes: %s.", classes, some(dropped))
    return study.updated(space=space, arms=arms)


def _check_tune(study: Study) -> None:
    """Tuning reads each image once, and a head that trains a token cannot."""
    heads = {name: choices for name, choices in study.tune.items() if name.startswith("adapt.")}
    corners = [study.trial.model_copy(update={"adapt": adapt}) for adapt in study.adaptations()]
    tuned = [corner for corner in corners if grid_of(study, corner)]
    for corner, values in product(tuned, product(*heads.values())):
        chosen = dict(zip(heads, values, strict=True))
        if make_head(corner.replace(chosen).adapt).trains_tokens:
            raise InputError(f"tune: {chosen} would train a token in every episode. Set trial.adapt.cls: fix.")
    if study.tune and len(tuned) < len(corners):
        log.warning("Trials whose head trains a token are not tuned.")


def _share_episodes(study: Study) -> Study:
    """Trials are ranked against each other, so all have to meet the same episodes."""
    episodes = min(episode_count(study.evaluation, adapt) for adapt in study.adaptations())
    if episodes < study.evaluation.episodes:
        log.warning("Trials may train a token, so all are scored on evaluation.finetune_episodes: %d.", episodes)
    return study.updated(evaluation=study.evaluation.replace({"episodes": episodes}))


def _variants(study: Study, kind: StudyKind, as_exported: dict[str, Any]) -> Iterator[tuple[str, TrialSettings]]:
    """Enough of the study's possible trials to find what could be wrong with any, each with its place."""
    if kind == "ablation":
        fixed = [(f"arms.{name}", study.arm_settings(name)) for name in study.arms]
    else:
        fixed = [("trial", study.trial)]
    yield from fixed  # first, so that nothing else is blamed for their faults
    _, shape = fixed[0]
    for name, choices in study.tune.items():
        yield from ((f"tune.{name}", shape.replace({name: value, "cls.block": 1})) for value in choices)
    if kind == "search":
        yield from ((f"the {name} control", settings) for name, settings in controls(study, as_exported).items())
        shapes = {name: extremes(axis) for name, axis in study.space.items() if name.startswith("backbone.")}
        yield from (("search.first", study.trial.replace(point)) for point in study.first_points())
        for values in product(*shapes.values()):
            shaped = study.trial.replace(dict(zip(shapes, values, strict=True)))
            for name, axis in study.space.items():
                yield from ((f"space.{name}", shaped.replace({name: value})) for value in extremes(axis))


def _check_settings(
    settings: TrialSettings, backbone: Backbone, source: Dataset | None, targets: dict[str, Target]
) -> None:
    backbone.check_size(settings.backbone.image_size)
    if settings.cls.block > (depth := backbone.architecture.depth):
        raise InputError(
            f"cls.block is {settings.cls.block}, but {settings.backbone.name} has {depth} blocks. Use 1 to {depth}."
        )
    make_head(settings.adapt)
    pieces_of(settings.features, depth, settings.cls.block)
    if source is None:
        return
    train, count, classes = settings.train, settings.domains.count, len(source.classes)
    if count != "classes" and count > classes:
        raise InputError(f"domains.count is {count}, but the source has {classes} classes. Use 0 to {classes}.")
    smallest = min(source.class_counts().values())
    if train.objective == "protonet" and (classes < train.way or smallest < train.shot + train.queries):
        raise InputError(
            f"protonet's episodes need {train.way} classes of {train.shot + train.queries} images, but the source has "
            f"{classes} classes, and the smallest has {smallest}. Lower train.way, train.shot or train.queries."
        )
    lenders = [name for name, target in targets.items() if "select" in target.pools]
    if train.styles and not lenders:
        raise InputError("train.styles come from selection images, and no target has any. Give one the role split.")
    for name in set(() if train.styles == "targets" else train.styles) - set(lenders):
        raise InputError(f"train.styles: {name!r} is not a target with selection images. {suggest(name, lenders)}")
    check_own(settings)


def _digests(targets: dict[str, Target], part: Any) -> set[str]:
    pools = [target.pools[part] for target in targets.values() if part in target.pools]
    return {pool.dataset.digests[row] for pool in pools for row in pool.rows}


def _facts(name: str, dataset: Dataset, study: Study, target: Target | None = None) -> DataFacts:
    facts = DataFacts(
        fingerprint=dataset.fingerprint,
        layout=dataset.layout,
        images=len(dataset),
        classes=dataset.classes,
        groups=dataset.group_count,
        skipped_images=len(dataset.problems),
        notes=dataset.remarks() + dataset.enlargement(study.trial.backbone.image_size),
        scale=dataset.scale,
    )
    if target:
        facts.notes += seen_in_pretraining(dataset.classes)
        facts.skipped_classes = target.skipped_classes
        facts.parts = {part: len(pool.rows) for part, pool in target.pools.items()}
        if target.moved:
            facts.split = digest(target.pools["test"].rows.tolist())
            facts.notes.append(
                f"Kept {counted(target.moved, 'image')} out of the test that trained or chose the model."
            )
        if target.skipped_classes:
            facts.notes.append(f"Skipped the classes that are too small: {some(target.skipped_classes)}.")
        if pool := target.pools.get("test"):
            class_of_each_group = np.unique([pool.labels, pool.units], axis=1)[0]
            facts.fewest_groups = int(np.unique(class_of_each_group, return_counts=True)[1].min())
    for note in facts.notes:
        log.warning("%s: %s", name, note)
    return facts

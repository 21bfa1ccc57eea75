"""Opening a study's source and targets, splitting the targets, and describing them for the record."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdcls.bucket import is_address
from cdcls.data import BUILTIN_PREFIX, Dataset, DataSpec, open_dataset
from cdcls.data.dataset import joined_by
from cdcls.data.gate import is_met, key_cautions, linked, marks_of, shared_groups, unlabelled_pool
from cdcls.data.public_sets import DATASETS as DOWNLOADS
from cdcls.data.public_sets import benchmark_set, seen_in_pretraining
from cdcls.data.spec import UnlabelledSpec
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot import Target, split_targets
from cdcls.model.export import Splits
from cdcls.model.loading import find_export
from cdcls.storage import digest
from search.record import DatasetInfo, Record, is_study, read_manifest
from search.record.datasets import UsedImages, read_used_images, stored_data
from search.study import Study
from search.study.space import extremes

log = logging.getLogger(__name__)


# Finding the images that trained or chose the model or settings that a study starts from. They cannot test it.


class Inheritance(NamedTuple):
    images: set[str]  # marks
    added: set[str]  # those that a resumed study did not have yet
    unread: list[str]  # those of `chosen_by` that were never found


def inheritance_of(study: Study, previous: Record | None) -> Inheritance:
    """The images that trained or chose what the study starts from.

    A resumed study has its own list, so it does not need the folders that it started from.
    """
    images: set[str] = set()
    unread = []
    for name in dict.fromkeys([*study.chosen_by, *_models(study)]):
        if is_study(Path(name)):
            images.update(*read_used_images(Path(name), read_manifest(Path(name))))
        elif export := find_export(name):
            images |= export.splits.marks
        elif marks := Splits.beside(name).marks:
            images |= marks
        elif name in study.chosen_by and not _was_read(name, previous):
            log.warning(
                "chosen_by: %s is neither a study's folder nor an export, so the images that it used cannot be kept "
                "out of the test. Correct the path.",
                name,
            )
            unread.append(name)
    added: set[str] = set()
    if previous and previous.trials:
        try:
            known = read_used_images(previous.folder, previous.manifest).inherited
            images, added = images | known, images - known
        except InputError as error:
            if len(images) < previous.manifest.inherited_images:
                raise InputError(
                    f"{error} To compute it again, first put the study or export that this one started from back at "
                    "its path (see `chosen_by`, `model` and `backbone` in study.json)."
                ) from None
    return Inheritance(images, added, unread)


def _was_read(name: str, previous: Record | None) -> bool:
    return (
        previous is not None
        and name in previous.manifest.study.chosen_by
        and name not in previous.manifest.unread_origins
    )


def _models(study: Study) -> list[str]:
    """Every name in the study that could be an export's."""
    names = [study.model]
    for key in ("backbone.name", "backbone.weights"):
        names += [study.trial.dotted()[key], *extremes(study.space.get(key, []))]
        names += [settings.get(key) for settings in (*study.arms.values(), *study.first_points())]
    return [name for name in names if isinstance(name, str)]


@dataclass
class StudyData:
    source: Dataset | None
    targets: dict[str, Target]
    source_info: DatasetInfo | None
    target_infos: dict[str, DatasetInfo]
    inherited: Inheritance
    met_in_test: int = 0

    def used(self) -> UsedImages:
        pools = [target.pools["select"] for target in self.targets.values() if "select" in target.pools]
        pools += [target.unlabelled for target in self.targets.values() if target.unlabelled]
        source = marks_of(self.source, range(len(self.source))) if self.source else set()
        selection = {mark for pool in pools for mark in marks_of(pool.dataset, pool.rows)}
        return UsedImages(source, selection, self.inherited.images)


def is_missing(spec: DataSpec) -> bool:
    return not (spec.path.startswith(BUILTIN_PREFIX) or is_address(spec.path) or os.path.exists(spec.path))


def refuse_missing_data(specs: list[DataSpec]) -> None:
    """Name all the datasets that are missing, and say where to get those of the benchmark."""
    lines = []
    for spec in filter(is_missing, specs):
        if known := benchmark_set(spec.path):
            lines.append(f"{spec.path} does not exist. Get it from {known.origin}. It should hold {known.form}.")
        elif (name := os.path.basename(spec.path).lower()) in DOWNLOADS:
            lines.append(f"{spec.path} does not exist. Run `cdcls data fetch {name}`.")
        else:
            lines.append(f"{spec.path} does not exist. Give a folder of images or a label file.")
    if any(benchmark_set(spec.path) for spec in filter(is_missing, specs)):
        lines.append(
            "Set the environment variable CDCLS_DATA to the folder that holds these datasets. To see the study's "
            "cost without them, add `--dry-run --gpus 8`."
        )
    if lines:
        raise InputError("\n".join(lines))


def open_data(study: Study, previous: Record | None) -> StudyData:
    """The images that the study began with, if it asks for the same and they are there. Otherwise, those read now."""
    pools = [target.unlabelled_spec for target in study.targets.values()]
    refuse_missing_data([spec for spec in (study.source, *study.targets.values(), *pools) if spec])
    inherited, data = inheritance_of(study, previous), None
    if previous and previous.trials and _reading(study) == _reading(previous.manifest.study):
        with suppress(InputError):  # what has changed is then told by the comparison of the two manifests
            data = _resumed(study, previous, inherited)
    data = data or _divided(study, inherited)
    for name, info in [("source", data.source_info), *data.target_infos.items()]:
        for note in info.notes if info else ():
            log.warning("%s: %s", name, note)
    return data


def _specs(study: Study) -> dict[str | None, DataSpec]:
    """By the target's name. The source has none."""
    return {name: spec for name, spec in [(None, study.source), *study.targets.items()] if spec}


def _reading(study: Study) -> dict[str | None, dict[str, object]]:
    """How each dataset is read, wherever it lies."""
    return {
        name: spec.model_dump(exclude={"path", "images"}) | {"unlabelled": bool(getattr(spec, "unlabelled", None))}
        for name, spec in _specs(study).items()
    }


def _resumed(study: Study, previous: Record, inherited: Inheritance) -> StudyData | None:
    manifest = previous.manifest.model_copy(update={"study": study}, deep=True)
    source, targets = stored_data(previous.folder, manifest, moved=_specs(study) != _specs(previous.manifest.study))
    tested = [target for target in targets.values() if target.role in ("split", "test")]
    if manifest.first_format >= 3 and any(
        is_met(each.dataset, inherited.added)[each.pools["test"].rows].any() for each in tested
    ):
        return None
    for name, spec in _specs(study).items():
        info = manifest.source if name is None else manifest.targets[name]
        with suppress(InputError):  # the stored list does not need the reader
            found = open_dataset(spec, as_source=name is None)
            if info and found.fingerprint != (info.as_read or info.fingerprint):
                info.as_read = found.fingerprint
                info.notes.append(
                    "Its images, labels or groups have changed. The study keeps those that it began with. To use the "
                    "new ones, choose a new --out."
                )
    return StudyData(source, targets, manifest.source, manifest.targets, inherited, manifest.met_in_test)


def _divided(study: Study, inherited: Inheritance) -> StudyData:
    source = open_dataset(study.source, as_source=True) if study.source else None
    datasets = {name: linked(open_dataset(spec)) for name, spec in study.targets.items()}
    shared = shared_groups([*datasets.values(), *filter(None, [source])])
    groups = dict(zip(datasets, shared, strict=False))
    roles = {name: (dataset, study.targets[name].role) for name, dataset in datasets.items()}
    targets = split_targets(roles, groups, study.evaluation, inherited.images)
    infos = {name: _target_info(target, study, inherited) for name, target in targets.items()}
    for name, spec in study.targets.items():
        infos[name].unlabelled = _add_unlabelled(targets[name], spec.unlabelled_spec, targets.values(), study)
    if source is None:
        return StudyData(None, targets, None, infos, inherited)

    free = np.flatnonzero(~np.isin(shared[-1], np.concatenate(shared[:-1])))
    kept = source.subset(free)
    lost = f"{len(source) - len(kept):,} of its {len(source):,} images share a group with a target"
    if len(kept.classes) < 2:
        raise InputError(
            f"source: {lost}, and too few remain to train on. Give other images as the source. If its groups only "
            "happen to have the targets' names, set `source.group_column: none`."
        )
    info = _info(kept, study)
    if len(kept) < len(source):
        info.as_read = source.fingerprint
        info.notes.append(f"{lost}, and are left out.")
    return StudyData(kept, targets, info, infos, inherited)


def _add_unlabelled(
    target: Target, spec: UnlabelledSpec | None, targets: Iterable[Target], study: Study
) -> DatasetInfo | None:
    """Give the target its pool, and describe that if it comes from a folder."""
    if spec is None:
        target.use_unlabelled(None)
        return None
    images = open_dataset(spec)
    tested = [(each.dataset, each.pools["test"].rows) for each in targets if "test" in each.pools]
    target.use_unlabelled(pool := unlabelled_pool(images, target.dataset, tested))
    return _info(pool, study).model_copy(update={"as_read": images.fingerprint})


def _info(dataset: Dataset, study: Study) -> DatasetInfo:
    changeable = not dataset.spec.path.startswith(BUILTIN_PREFIX)
    return DatasetInfo(
        fingerprint=dataset.fingerprint,
        layout=dataset.layout,
        images=len(dataset),
        classes=dataset.classes,
        groups=dataset.group_count,
        skipped_images=len(dataset.problems),
        notes=dataset.remarks() + (dataset.enlargement(study.trial.backbone.image_size) if changeable else []),
        scale=dataset.scale,
    )


def _target_info(target: Target, study: Study, inherited: Inheritance) -> DatasetInfo:
    dataset, info = target.dataset, _info(target.dataset, study)
    info.skipped_classes = target.skipped_classes
    info.parts = {part: len(pool.rows) for part, pool in target.pools.items()}
    info.notes += seen_in_pretraining(dataset.classes) + key_cautions(dataset, inherited.images)
    if target.moved or not np.array_equal(dataset.units, joined_by(dataset.digests, dataset.groups)):
        info.split = digest([dataset.units.tolist(), *(pool.rows.tolist() for pool in target.pools.values())])
    if target.moved:
        images = counted(target.moved, "image")
        done = f"Left out {images}" if target.role == "test" else f"Moved {images} to the other side of the split"
        info.notes.append(f"{done}, because a group that trains or chooses a model cannot test it.")
    if target.skipped_classes:
        info.notes.append(
            f"Skipped the classes that are too small for the episodes: {first_few(target.skipped_classes)}. To "
            "keep them, lower evaluation.shots or evaluation.queries."
        )
    return info

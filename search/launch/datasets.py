"""Opening a study's source and targets, splitting the targets, and describing them for the record."""

import logging
import os
from dataclasses import dataclass

import numpy as np

from cdcls.data import BUILTIN_PREFIX, Dataset, DataSpec, open_dataset
from cdcls.data.benchmark_sets import benchmark_set
from cdcls.data.copies import survey_near_copies
from cdcls.data.fetch import DATASETS as DOWNLOADS
from cdcls.data.published_counts import seen_in_pretraining
from cdcls.digests import digest
from cdcls.errors import InputError, counted, first_few
from cdcls.fewshot import Target, split_target
from cdcls.settings import Part
from search.launch.inherited_images import inheritance_of
from search.record import DatasetInfo, Record
from search.record.formats import tracks_used_images
from search.record.images import UsedImages
from search.study import Study

log = logging.getLogger(__name__)


@dataclass
class StudyData:
    source: Dataset | None
    targets: dict[str, Target]
    used: UsedImages
    unread_origins: list[str]  # those of `chosen_by` that were not found

    def digests(self, part: Part) -> set[str]:
        """The digests of all targets' selection images, or test images."""
        pools = [target.pools[part] for target in self.targets.values() if part in target.pools]
        return {pool.dataset.digests[row] for pool in pools for row in pool.rows}


def is_missing(spec: DataSpec) -> bool:
    return not spec.path.startswith(BUILTIN_PREFIX) and not os.path.exists(spec.path)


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
    refuse_missing_data([spec for spec in (study.source, *study.targets.values()) if spec])
    source = open_dataset(study.source, as_source=True) if study.source else None
    inherited = inheritance_of(study, previous)
    kept_from_test = inherited.images
    if previous and not tracks_used_images(previous.manifest.first_format):
        kept_from_test = set()
    targets = {
        name: split_target(open_dataset(spec), spec.role, study.evaluation, kept_from_test)
        for name, spec in study.targets.items()
    }
    used = UsedImages(set(source.digests if source else ()), inherited.images)
    return StudyData(source, targets, used, inherited.unread)


def describe_dataset(name: str, dataset: Dataset, study: Study, target: Target | None = None) -> DatasetInfo:
    info = DatasetInfo(
        fingerprint=dataset.fingerprint,
        layout=dataset.layout,
        images=len(dataset),
        classes=dataset.classes,
        groups=dataset.group_count,
        skipped_images=len(dataset.problems),
        notes=dataset.remarks(),
        scale=dataset.scale,
    )
    if not dataset.spec.path.startswith(BUILTIN_PREFIX):  # advice is for data that the user can change
        info.notes += dataset.enlargement(study.trial.backbone.image_size)
        if target:
            info.notes += seen_in_pretraining(dataset.classes) + _near_copy_notes(target)
    if target:
        info.skipped_classes = target.skipped_classes
        info.parts = {part: len(pool.rows) for part, pool in target.pools.items()}
        if target.moved:
            info.split = digest(target.pools["test"].rows.tolist())
            info.notes.append(
                f"Moved {counted(target.moved, 'image')} from the test images to the selection images, because images "
                "that trained or chose the starting model cannot test it fairly."
            )
        if target.skipped_classes:
            info.notes.append(
                f"Skipped the classes that are too small for the episodes: {first_few(target.skipped_classes)}. To "
                "keep them, lower evaluation.shots or evaluation.queries."
            )
        if pool := target.pools.get("test"):
            class_of_each_group = np.unique([pool.labels, pool.units], axis=1)[0]
            info.fewest_groups = int(np.unique(class_of_each_group, return_counts=True)[1].min())
    for note in info.notes:
        log.warning("%s: %s", name, note)
    return info


def _near_copy_notes(target: Target) -> list[str]:
    """A note on the near copies that no group covers. The split does not follow them, so that it stays the seed's."""
    copies = survey_near_copies(target.dataset)
    if not (sets := copies.ungrouped()):
        return []
    note = f"{copies.described(sets)}. A near copy in an episode's support flatters the score."
    if target.role == "split":
        selects, tests = (set(target.pools[part].rows.tolist()) for part in ("select", "test"))
        crossing = sum(len(tests.intersection(rows)) for rows in sets if not selects.isdisjoint(rows))
        note += f" Test images with a near copy among the selection images: {crossing:,}."
    return [
        f"{note} Give the images of one object the same group, with this target's `group_column` or `group_pattern`, "
        "and set `evaluation.disjoint_groups: true`."
    ]

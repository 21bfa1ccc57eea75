"""Finding the images that trained or chose the model or settings that a study starts from. They cannot test it."""

import logging
from pathlib import Path
from typing import NamedTuple

from cdcls.errors import InputError
from cdcls.fewshot.evaluate_model import used_digests
from cdcls.model.loading import find_export
from search.record import Record, is_study, read_manifest
from search.record.images import all_used_images, read_used_images
from search.study import Study
from search.study.space import extremes

log = logging.getLogger(__name__)


class Inheritance(NamedTuple):
    images: set[str]  # digests
    unread: list[str]  # those of `chosen_by` that were never found


def inheritance_of(study: Study, previous: Record | None) -> Inheritance:
    """The images that trained or chose what the study starts from.

    A resumed study has its own list, so it does not need the folders that it started from.
    """
    images, unread = set(), []
    for name in dict.fromkeys([*study.chosen_by, *_models(study)]):
        if is_study(Path(name)):
            images |= all_used_images(Path(name), read_manifest(Path(name)))
        elif export := find_export(name):
            images |= used_digests(export.splits)
        elif name in study.chosen_by and not _was_read(name, previous):
            log.warning(
                "chosen_by: %s is neither a study's folder nor an export, so the images that it used cannot be kept "
                "out of the test. Correct the path.",
                name,
            )
            unread.append(name)
    if previous and previous.trials:
        try:
            images |= read_used_images(previous.folder, previous.manifest).inherited
        except InputError as error:
            if len(images) < previous.manifest.inherited_images:
                raise InputError(
                    f"{error} To compute it again, first put the study or export that this one started from back at "
                    "its path (see `chosen_by`, `model` and `backbone` in study.json)."
                ) from None
    return Inheritance(images, unread)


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

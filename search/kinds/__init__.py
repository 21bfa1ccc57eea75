"""The kinds of study: what differs between a search, an ablation and a single training.

To add one, subclass `StudyKind` in a new file of this folder. A study file then names it under `kind`.
"""

import pkgutil
from importlib import import_module

from cdcls.errors import InputError, suggest
from search.kinds.base import KINDS, StudyKind
from search.record import Record
from search.study import Study

__all__ = ["KINDS", "StudyKind", "kind_in_file", "kind_of"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def kind_of(record: Record) -> StudyKind:
    """The record, seen as the kind of study that it is."""
    return _named(record.manifest.kind)(record)


def kind_in_file(study: Study) -> type[StudyKind]:
    """The kind that a study file describes."""
    return _named(study.kind or ("ablation" if study.arms else "search"))


def _named(name: str) -> type[StudyKind]:
    if name not in KINDS:
        raise InputError(f"kind: {name!r} is no kind of study. {suggest(name, KINDS)}")
    return KINDS[name]

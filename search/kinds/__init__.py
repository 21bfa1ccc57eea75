"""The kinds of study. All that differs between a search, an ablation and a single training is in their classes.

To add a kind, subclass `StudyKind` in a file of its own and list it here.
"""

from search.kinds.ablation import Ablation
from search.kinds.base import StudyKind
from search.kinds.search import Search
from search.kinds.single import SingleTraining
from search.record import Record
from search.study import Study

__all__ = ["Ablation", "Search", "SingleTraining", "StudyKind", "default_kind", "kind_of"]

_KINDS: list[type[StudyKind]] = [Search, Ablation, SingleTraining]
_BY_NAME = {kind.name: kind for kind in _KINDS}


def kind_of(record: Record) -> StudyKind:
    """The record, seen as the kind of study that it is."""
    return _BY_NAME[record.manifest.kind](record)


def default_kind(study: Study) -> type[StudyKind]:
    """The kind that a study file describes."""
    return Ablation if study.arms else Search

"""Filling in what a study file leaves to its data, its model and its earlier launches."""

import logging
from typing import Any

from cdcls.errors import InputError, first_few
from search.study import Range, Study
from search.study.layers import is_declared
from search.study.space import extremes

log = logging.getLogger(__name__)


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

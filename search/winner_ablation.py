"""`cdcls ablate --from`: the ablations that explain a search, by its best settings or by its axes."""

import math
from typing import Any

import numpy as np

from cdcls.errors import InputError
from cdcls.settings import TrialSettings
from search.kinds import kind_of
from search.kinds.requests import FRESH_SEEDS, WITHOUT_CD_CLS, controls, identity
from search.labels import folder_text, value_text
from search.record import Manifest, Record, Trial, ranking
from search.results.explanations import CD_CLS, methods_in
from search.study import Axis, Range, Study
from search.study.space import every_value

Arms = dict[str, dict[str, Any]]

_VALUES = 4  # of an axis that has more


def explaining_study(record: Record, number: int | None = None) -> Study:
    """The winner, or the trial with that number; then it with each setting put back to the paper control's."""
    study = record.manifest.study
    subject = next(iter(kind_of(record).best_seeds()), None) if number is None else record.trial(number)
    if subject is None or not ranking.trials_of_kind(record, "control"):
        raise InputError(f"{record.folder} is not a search with a complete trial. Name a study to ablate.")
    name = "winner" if number is None else f"trial {number}"
    fixed, settings = study.trial.dotted(), kind_of(record).at_full_size(subject)
    own = {key: value for key, value in settings.dotted().items() if value != fixed.get(key)}
    own.pop("train.seed", None)

    changes = _put_back(record.manifest, settings)
    if changes and CD_CLS in methods_in(settings):
        changes[f"without {CD_CLS}"] = WITHOUT_CD_CLS
    changes = _with_an_effect(record.manifest, settings, changes)
    if not changes:
        raise InputError(
            f"The {name} of {record.folder} has the paper's settings, so there is no difference to explain. To "
            f"measure CD-CLS's parts, run: cdcls ablate components --from {folder_text(record)} --out NEW_FOLDER"
        )
    # Seeds that neither the search nor its confirmation chose by.
    trial = study.trial.replace({"train.seed": study.trial.train.seed + 2 * FRESH_SEEDS})
    explaining = study.without_variation().updated(
        description=f"What each setting of {record.manifest.name}'s {name} is worth.",
        trial=trial,
        tune={},
        arms={name: own} | {arm: own | change for arm, change in changes.items()},
    )
    return explaining.taken_from(record.folder)


def axes_study(record: Record, number: int | None = None) -> Study:
    """Each searched axis varied alone, around the best searched settings or those of the trial with that number."""
    study, kind = record.manifest.study, kind_of(record)
    centre = _best_searched_trial(record) if number is None else record.trial(number)
    axes = {name: _spanning_values(axis) for name, axis in study.space.items()}
    axes = {name: values for name, values in axes.items() if len(values) > 1}
    if centre is None or not axes:
        raise InputError(
            f"--axes needs a search with a complete trial and an axis of two or more values, and {record.folder} is "
            "none. Give such a search to --from."
        )
    settings = kind.at_full_size(centre).replace({"train.seed": study.trial.train.seed + 2 * FRESH_SEEDS})
    arms: Arms = {}
    for name, values in axes.items():
        condition = study.when.get(name, {})
        needed = {key: allowed[0] for key, allowed in condition.items() if settings.dotted()[key] not in allowed}
        texts = [value_text(value) for value in values]
        for value, text in zip(values, texts, strict=True):
            arms[f"{name} = {text if texts.count(text) == 1 else value}"] = needed | {name: value}
    description = f"What each axis of {record.manifest.name} does, around its trial {centre.number}."
    varied = study.without_variation().updated(kind="axes", description=description, trial=settings, tune={}, arms=arms)
    return varied.taken_from(record.folder)


def _best_searched_trial(record: Record) -> Trial | None:
    """The best finalist, or else the search's leader. A control would not do: most axes have no effect in it."""
    searched = ranking.ranked(ranking.trials_of_kind(record, "search"))
    finalist = ranking.best_searched(record, kind_of(record).candidates())
    return next((trial for trial in searched if finalist in (None, trial.name)), None)


def _spanning_values(axis: Axis) -> list[Any]:
    """A few values from one end of an axis to the other. Choices that have no order are all taken."""
    if isinstance(axis, Range) and not axis.step:
        points = (np.geomspace if axis.log else np.linspace)(axis.low, axis.high, _VALUES)
        inner = [round(point) if isinstance(axis.low, int) else float(f"{point:.3g}") for point in points[1:-1]]
        return sorted({axis.low, *(value for value in inner if axis.low < value < axis.high), axis.high})
    values = list(every_value(axis))
    if len(values) <= _VALUES or not all(isinstance(value, int | float) or value == "classes" for value in values):
        return values
    values.sort(key=lambda value: math.inf if value == "classes" else value)
    return [values[round(index)] for index in np.linspace(0, len(values) - 1, _VALUES)]


def _put_back(manifest: Manifest, settings: TrialSettings) -> Arms:
    named = controls(manifest.study, manifest.as_exported)
    untrained = manifest.study.trial.replace({"train.epochs": 0, "features.neighbours": 0})  # where there is no source
    reference = next((named[name] for name in ("paper", "export", "prototypes") if name in named), untrained).dotted()
    reference |= {f"losses.{name}.weight": 0.0 for name in settings.losses}
    reference |= {f"methods.{name}.enabled": False for name in settings.methods}
    del reference["train.seed"]
    differing = [key for key, value in settings.dotted().items() if reference.get(key, value) != value]
    return {f"{key} = {value_text(reference[key])}": {key: reference[key]} for key in differing}


def _with_an_effect(manifest: Manifest, settings: TrialSettings, changes: Arms) -> Arms:
    """The changes, less those that compute the same as the settings themselves or as an earlier change."""
    seen, kept = {identity(manifest, settings)}, {}
    for name, change in changes.items():
        if (computed := identity(manifest, settings.replace(change))) not in seen:
            seen.add(computed)
            kept[name] = change
    return kept

"""The ablation that explains a search's winner."""

from typing import Any

from cdcls.errors import InputError
from cdcls.settings import TrialSettings
from search.record import Head, Record
from search.results.credit import CD_CLS, methods_in
from search.results.labels import value_text
from search.schedule import ranking
from search.schedule.design import FRESH_SEEDS, WITHOUT_CD_CLS, controls, identity
from search.study import Study

Arms = dict[str, dict[str, Any]]


def explaining_study(record: Record, number: int | None = None, started: Head | None = None) -> Study:
    """The winner, or the trial with that number; then it with each setting put back to the paper control's.

    `started` is the head of this ablation, if an earlier launch began it.
    """
    study = record.head.study
    subject = ranking.best_trial(record) if number is None else record.trial(number)
    if subject is None or record.head.kind != "search":
        raise InputError(f"{record.folder} is not a search with a complete trial. Name a study to ablate.")
    name = "winner" if number is None else f"trial {number}"
    fixed = study.trial.dotted()
    own = {key: value for key, value in subject.settings.dotted().items() if value != fixed.get(key)}
    own.pop("train.seed", None)

    changes = _put_back(record.head, subject.settings)
    if started is None or started.first_format >= 3:  # an older one goes on with the arms that it had
        if changes and CD_CLS in methods_in(subject.settings):
            changes[f"without {CD_CLS}"] = WITHOUT_CD_CLS
        changes = _with_an_effect(record.head, subject.settings, changes)
    if not changes:
        raise InputError(
            f"The {name} of {record.folder} has the paper's settings. Try: cdcls ablate components --from …"
        )
    # Seeds that neither the search nor its confirmation chose by.
    trial = study.trial.replace({"train.seed": study.trial.train.seed + 2 * FRESH_SEEDS})
    explaining = study.without_variation().updated(
        description=f"What each setting of {record.head.name}'s {name} is worth.",
        trial=trial,
        tune={},
        arms={name: own} | {arm: own | change for arm, change in changes.items()},
    )
    return explaining.taken_from(record.folder)


def _put_back(head: Head, settings: TrialSettings) -> Arms:
    named = controls(head.study, head.as_exported)
    reference = next(named[name] for name in ("paper", "export", "prototypes") if name in named).dotted()
    reference |= {f"losses.{name}.weight": 0.0 for name in settings.losses}
    reference |= {f"methods.{name}.enabled": False for name in settings.methods}
    del reference["train.seed"]
    differing = [key for key, value in settings.dotted().items() if reference.get(key, value) != value]
    return {f"{key} = {value_text(reference[key])}": {key: reference[key]} for key in differing}


def _with_an_effect(head: Head, settings: TrialSettings, changes: Arms) -> Arms:
    """Without those that compute the same as the settings themselves, or as an earlier change."""
    seen, kept = {identity(head, settings)}, {}
    for name, change in changes.items():
        if (computed := identity(head, settings.replace(change))) not in seen:
            seen.add(computed)
            kept[name] = change
    return kept

"""`cdcls ablate --from`: an ablation that puts each setting of a search's winner back to its default."""

from typing import Any

from cdcls.errors import InputError
from cdcls.settings import TrialSettings
from search.design.controls import WITHOUT_CD_CLS, controls
from search.design.keys import identity
from search.design.requests import FRESH_SEEDS
from search.kinds import kind_of
from search.record import Manifest, Record, ranking
from search.record.formats import drops_arms_without_effect
from search.study import Study
from search.wording.attribution import CD_CLS, methods_in
from search.wording.labels import value_text

Arms = dict[str, dict[str, Any]]


def explaining_study(record: Record, number: int | None = None, started: Manifest | None = None) -> Study:
    """The winner, or the trial with that number; then it with each setting put back to the paper control's.

    `started` is the manifest of this ablation, if an earlier launch began it.
    """
    study = record.manifest.study
    subject = kind_of(record).best_trial() if number is None else record.trial(number)
    if subject is None or not ranking.trials_of_kind(record, "control"):
        raise InputError(f"{record.folder} is not a search with a complete trial. Name a study to ablate.")
    name = "winner" if number is None else f"trial {number}"
    fixed, settings = study.trial.dotted(), kind_of(record).at_full_size(subject)
    own = {key: value for key, value in settings.dotted().items() if value != fixed.get(key)}
    own.pop("train.seed", None)

    changes = _put_back(record.manifest, settings)
    if started is None or drops_arms_without_effect(started.first_format):
        if changes and CD_CLS in methods_in(settings):
            changes[f"without {CD_CLS}"] = WITHOUT_CD_CLS
        changes = _with_an_effect(record.manifest, settings, changes)
    if not changes:
        raise InputError(
            f"The {name} of {record.folder} has the paper's settings, so there is no difference to explain. To "
            f"measure CD-CLS's parts, run: cdcls ablate components --from {record.folder} --out NEW_FOLDER"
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


def _put_back(manifest: Manifest, settings: TrialSettings) -> Arms:
    named = controls(manifest.study, manifest.as_exported)
    reference = next(named[name] for name in ("paper", "export", "prototypes") if name in named).dotted()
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

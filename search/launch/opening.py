"""Creating a study's record, or reopening it for a resume if the study's changes leave its scores comparable."""

import logging
import platform
import uuid
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cdcls import __version__
from cdcls.effective_settings import ARITHMETIC_VERSION
from cdcls.errors import InputError, first_few
from search.kinds import kind_of
from search.launch.plan import Plan
from search.record import Launch, Record, Trial, is_study, ranking
from search.record.arrays import write_arrays
from search.record.changes import changed_code, incomparable
from search.record.entries import BudgetCuts
from search.record.folder import backbone_path, target_path
from search.record.images import write_used_images
from search.record.lock import LEASE_NAME, LOCK_NAME
from search.record.repair import delete_stale_files, is_intact, repair
from search.study.space import contains

log = logging.getLogger(__name__)

_NOT_ASKED_FOR = "as the study no longer asks for it"
_LIBRARIES = ("torch", "timm", "numpy", "pillow", "scikit-learn", "ray", "optuna", "mlflow")


def check_out_folder(folder: Path) -> None:
    if is_study(folder) or not folder.exists():
        return
    # A driver that was killed before its first write leaves the lock, and perhaps a draft.
    ours = (LOCK_NAME, LEASE_NAME)
    if not folder.is_dir() or any(path.name not in ours and path.suffix != ".partial" for path in folder.iterdir()):
        raise InputError(
            f"--out {folder} exists and is not a study: it has no study.json. Choose a new or an empty folder."
        )


def refuse_incomparable(plan: Plan, previous: Record | None, *, accept_code: bool) -> None:
    if previous and previous.trials and (differences := incomparable(previous, plan.manifest)):
        raise InputError(
            f"{previous.folder} was started with other settings or data, so its scores would not compare:\n  "
            + "\n  ".join(differences)
            + "\nUndo the change, or choose a new --out."
        )
    if previous and not accept_code and (modules := changed_code(previous, plan.manifest)):
        raise InputError(
            f"{previous.folder} has trials that ran other code: {first_few(modules)} changed since. "
            "Undo the change, or choose a new --out. If it computes the same, add --accept-code."
        )


def open_record(plan: Plan, folder: Path, previous: Record | None, launched: float) -> Record:
    record = previous or Record(folder, plan.manifest)
    if previous:
        old = previous.manifest
        _close_killed_launch(previous)
        if previous.trials:
            history = {
                "exhausted": old.exhausted,
                "cuts": old.cuts if old.study.search.budget == plan.manifest.study.search.budget else BudgetCuts(),
                "verdicts": old.verdicts,
                "code": old.code | plan.manifest.code,
                "accepted_changes": sorted({*old.accepted_changes, *changed_code(previous, plan.manifest)}),
                "backbones": old.backbones | plan.manifest.backbones,
            }
            record.manifest = plan.manifest.model_copy(update=history)
            _retry_failures(record, all_of_them=old.state == "failed")
        else:
            record.manifest = plan.manifest
        record.manifest.first_format = old.first_format
        record.manifest.id, record.manifest.name, record.manifest.launches = old.id, old.name, old.launches
    versions = {"cdcls": __version__, "python": platform.python_version()} | {
        name: version(name) for name in _LIBRARIES
    }
    record.manifest.launches.append(
        Launch(id=uuid.uuid4().hex, started=launched, versions=versions, arithmetic=ARITHMETIC_VERSION)
    )
    record.save_manifest()  # first, because it is what makes the folder a study

    for digest, backbone in plan.backbones.items():
        if not is_intact(backbone_path(folder, digest)):
            backbone.save(backbone_path(folder, digest))
    for name, target in plan.data.targets.items():
        dataset, rows = target.dataset, {part: pool.rows for part, pool in target.pools.items()}
        described = {"labels": dataset.labels, "units": dataset.units, "digests": np.array(dataset.digests, "S")}
        write_arrays(target_path(folder, record.manifest, name), described | rows)
    write_used_images(folder, plan.data.used)
    repair(record)
    _follow_study(record)
    delete_stale_files(record)
    return record


def _close_killed_launch(record: Record) -> None:
    """Give a launch that was killed the end of its last sign of life, so that a budget counts it."""
    launch = record.manifest.launches[-1]
    if launch.ended is None:
        signs = [point.time for trial in record.trials for point in trial.curve]
        signs += [trial.ended or trial.created for trial in record.trials]
        launch.ended = max([launch.started, *signs])


def _retry_failures(record: Record, *, all_of_them: bool) -> None:
    """Reopen the failed tests. In a study that gave up, reopen all failures: their cause may be fixed now."""
    for training in list(record.trainings.values()):
        if training.error and all_of_them:
            record.save_training(training.model_copy(update={"error": None, "cause": None}))
    for trial in record.trials:
        if trial.state == "failed" and all_of_them:
            trial.retried = True
            record.reopen_trial(trial)
        elif trial.state == "complete" and trial.error:
            record.end_trial(trial, "complete")


def _follow_study(record: Record) -> None:
    """Drop the unfinished trials that an edit has left outside the study, and take up those that it brings back."""
    points = {request.identity for request in kind_of(record).opening_trials() if request.identity}
    revocable = ["left the study"] if record.manifest.cuts.search_ended else ["left the study", "out of budget"]
    for trial in record.trials:
        if trial.unfinished and trial.identity not in points and not _is_asked_for(record, trial):
            log.warning("Trial %d is dropped, %s.", trial.number, _NOT_ASKED_FOR)
            record.end_trial(trial, "dropped", _NOT_ASKED_FOR, "left the study")
        elif trial.cause in revocable and (trial.identity in points or _is_asked_for(record, trial)):
            record.reopen_trial(trial)


def _is_asked_for(record: Record, trial: Trial) -> bool:
    study, fixed = record.manifest.study, record.manifest.study.trial.dotted()
    match trial.kind:
        case "search":
            axes = {name: study.space.get(name, [fixed.get(name)]) for name in trial.params}
            return all(contains(axis, trial.params[name]) for name, axis in axes.items())
        case "arm":
            return trial in kind_of(record).candidates().get(trial.name, [])
        case "confirm":
            return study.confirm.finalists > 0 and trial in ranking.seeds_of(record, ranking.original(record, trial))
        case _:
            return True

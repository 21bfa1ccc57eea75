"""From a plan to the record that a launch works on: a new one, or the old one if its scores still compare."""

import platform
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cdcls import __version__
from cdcls.canonical import ARITHMETIC
from cdcls.errors import InputError, some
from search.launch.plan import Plan
from search.record import Launch, Record, Training, is_study
from search.record.arrays import write_arrays
from search.record.changes import changed_code, incomparable
from search.record.folder import backbone_path, target_path
from search.record.lock import LEASE_NAME, LOCK_NAME

_LIBRARIES = ("torch", "timm", "numpy", "pillow", "scikit-learn", "ray", "optuna", "mlflow")


def check_out_folder(folder: Path) -> None:
    if is_study(folder) or not folder.exists():
        return
    # A driver that was killed before its first write leaves the lock, and perhaps a draft.
    ours = (LOCK_NAME, LEASE_NAME)
    if not folder.is_dir() or any(path.name not in ours and path.suffix != ".partial" for path in folder.iterdir()):
        raise InputError(f"--out {folder} exists and is not a study. Choose a new or an empty folder.")


def refuse_incomparable(plan: Plan, previous: Record | None, *, accept_code: bool) -> None:
    if previous and previous.trials and (differences := incomparable(previous.head, plan.head)):
        raise InputError(
            f"{previous.folder} was started with other settings or data, so its scores would not compare:\n  "
            + "\n  ".join(differences)
            + "\nUndo the change, or choose a new --out."
        )
    if previous and not accept_code and (modules := changed_code(previous, plan.head)):
        raise InputError(
            f"{previous.folder} has trials that ran other code: {some(modules)} changed since. Undo the change, or "
            "choose a new --out. If it computes the same, add --accept-code."
        )


def open_record(plan: Plan, folder: Path, previous: Record | None) -> Record:
    record = previous or Record(folder, plan.head)
    if previous:
        old = previous.head
        if previous.trials:
            history = {
                "exhausted": old.exhausted,
                "verdicts": old.verdicts,
                "code": old.code | plan.head.code,
                "accepted_changes": sorted({*old.accepted_changes, *changed_code(previous, plan.head)}),
                "backbones": old.backbones | plan.head.backbones,
            }
            record.head = plan.head.model_copy(update=history)
            if old.state == "failed":
                _retry_failures(record)
        else:
            record.head = plan.head
        record.head.first_format = old.first_format
        record.head.id, record.head.name, record.head.launches = old.id, old.name, old.launches
    versions = {"cdcls": __version__, "python": platform.python_version()} | {
        name: version(name) for name in _LIBRARIES
    }
    record.head.launches.append(
        Launch(id=uuid.uuid4().hex, started=time.time(), versions=versions, arithmetic=ARITHMETIC)
    )
    record.save_head()  # first, because it is what makes the folder a study

    for digest, backbone in plan.backbones.items():
        if not backbone_path(folder, digest).exists():
            backbone.save(backbone_path(folder, digest))
    for name, target in plan.targets.items():
        dataset, rows = target.dataset, {part: pool.rows for part, pool in target.pools.items()}
        described = {"labels": dataset.labels, "units": dataset.units, "digests": np.array(dataset.digests, "S")}
        write_arrays(target_path(folder, record.head, name), described | rows)
    for trial in record.trials:
        if trial.state == "interrupted":  # on disk it may still say running
            record.save_trial(trial)
    record.sweep()
    return record


def _retry_failures(record: Record) -> None:
    """A study that gave up is run again after its cause was mended, so its failures get another try."""
    for training in list(record.trainings.values()):
        if training.error:
            record.save_training(Training(key=training.key))
    for trial in record.trials:
        if trial.state == "failed":
            trial.state, trial.error, trial.ended = "waiting", None, None
            record.save_trial(trial)

"""Creating a study's record, or reopening it for a resume if the study's changes leave its scores comparable."""

import logging
import platform
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cdcls import __version__
from cdcls.bucket import address_of, bucket_of
from cdcls.errors import InputError, first_few
from cdcls.keys import ARITHMETIC_VERSION
from cdcls.plugins import changed_modules
from cdcls.settings import TrialSettings
from cdcls.storage import is_empty, refuse_address
from search.kinds import kind_of
from search.launch.plan import Plan
from search.record import Launch, Record, Trial, is_study, ranking
from search.record.copies import publish
from search.record.datasets import write_data, write_used_images
from search.record.folder import backbone_path
from search.record.lock import LEASE_NAME, LOCK_NAME, up_to_date
from search.record.manifest import BudgetCuts, DatasetInfo, Manifest, backbone_key
from search.record.repair import delete_stale_files, is_intact, repair
from search.study.space import contains

log = logging.getLogger(__name__)


_NOT_ASKED_FOR = "as the study no longer asks for it"
_LIBRARIES = ("torch", "timm", "numpy", "pillow", "scikit-learn", "ray", "optuna", "mlflow")


def checked_out_folder(folder: Path) -> Path:
    """The folder to work in, if it is a study's or can become one."""
    refuse_address(folder := up_to_date(folder))
    if is_study(folder) or not folder.exists():
        return folder
    # A driver that was killed before its first write leaves the lock, and perhaps a draft.
    if bucket := bucket_of(folder):
        is_free = bucket.list(folder).keys() <= {folder / LEASE_NAME}
    else:
        is_free = folder.is_dir() and is_empty(folder, LOCK_NAME, LEASE_NAME)
    if not is_free:
        raise InputError(
            f"--out {address_of(folder)} exists and is not a study: it has no study.json. Choose a new or an empty "
            "folder."
        )
    return folder


def refuse_incomparable(plan: Plan, previous: Record | None, *, accept_code: bool) -> None:
    if previous and previous.trials and (differences := incomparable(previous, plan.manifest)):
        raise InputError(
            f"{previous.address} was started with other settings or data, so its scores would not compare:\n  "
            + "\n  ".join(differences)
            + "\nUndo the change, or choose a new --out."
        )
    if previous and not accept_code and (modules := changed_code(previous, plan.manifest)):
        raise InputError(
            f"{previous.address} has trials that ran other code: {first_few(modules)} changed since. "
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
            publish(backbone_path(folder, digest))
    write_data(folder, record.manifest, plan.data.source, plan.data.targets)
    write_used_images(folder, plan.data.used())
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


# Which changes to a study would make its old scores incomparable with new ones.


def incomparable(old: Record, new: Manifest) -> list[str]:
    """A line per difference. The budget, the space, the sampler, resources and paths are free to change."""
    before, after = _scored_under(old.manifest), _scored_under(new)
    for name in new.study.space:
        after.pop(f"trial.{name}", None)
        before.pop(f"trial.{name}", None)
    lines = _differences(before, after)
    lines += [
        f"the weights of {key}: {digest} → {new.backbones[key]}"
        for key, digest in old.manifest.backbones.items()
        if new.backbones.get(key, digest) != digest
    ]
    datasets = ["source", *(f"targets.{name}" for name in old.manifest.targets.keys() & new.targets.keys())]
    if old.manifest.format < 4 and any(before[key] != after[key] for key in datasets):
        lines.append(
            "If the data are unchanged, this release reads them otherwise than the earlier one that started the study. "
            "It can still be shown, reported and exported."
        )
    return lines or _changed_arms(old, new) + _broken_by_trials(old, new)


def _broken_by_trials(old: Record, new: Manifest) -> list[str]:
    """A line for each axis that has become a fixed setting, if a trial that could still win has another value."""
    fixed, lines = new.study.trial.dotted(), []
    for name in (name for name in old.manifest.study.space if name not in new.study.space):
        complete = [trial for trial in old.trials if trial.kind == "search" and trial.state == "complete"]
        if others := [trial.number for trial in complete if trial.params.get(name, fixed.get(name)) != fixed.get(name)]:
            lines.append(
                f"trial.{name}: searched → {fixed.get(name)}, but these trials have another: {first_few(others)}"
            )
    return lines


def _changed_arms(old: Record, new: Manifest) -> list[str]:
    """A line for each arm whose settings differ from those that its trials ran with."""
    firsts = {trial.name: trial for trial in reversed(old.trials) if trial.kind == "arm"}
    lines = []
    for name in (name for name in new.study.arms if name in firsts):
        trial = firsts[name]
        tuned = new.study.tune.keys() - new.study.arms[name].keys() if trial.tune else ()
        ran = _settings(old.manifest, trial.settings) | dict.fromkeys(trial.tune, "tuned")
        wanted = _settings(new, new.study.arm_settings(name)) | dict.fromkeys(tuned, "tuned")
        del ran["train.seed"], wanted["train.seed"]
        lines += [f"arms[{name}].{line}" for line in _differences(ran, wanted)]
    return lines


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [
        f"{key}: {before.get(key, 'absent')} → {after.get(key, 'absent')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _scored_under(manifest: Manifest) -> dict[str, Any]:
    study = manifest.study
    info: dict[str, Any] = {"kind": manifest.kind, "source": _described(manifest.source)}
    for name, target in manifest.targets.items():
        info |= {f"targets.{name}": _described(target), f"targets.{name}.role": study.targets[name].role}
        info[f"targets.{name}.unlabelled"] = _described(target.unlabelled)
        split = "which images select and which test (this depends on their groups, `chosen_by` and the starting model)"
        info[f"targets.{name}: {split}"] = target.split or "by the seed"
    info |= {f"evaluation.{name}": value for name, value in study.evaluation.dotted().items()}
    info |= {f"tune.{name}": choices for name, choices in study.tune.items()}
    info |= {f"search.proxy.{name}": value for name, value in study.search.proxy.items()}
    info["search.rung_images"] = study.search.rung_images
    return info | {f"trial.{name}": value for name, value in _settings(manifest, study.trial).items()}


def _settings(manifest: Manifest, settings: TrialSettings) -> dict[str, Any]:
    """The settings to compare. A backbone is known by its weights, not by where they lie."""
    named = {
        name: value for name, value in settings.dotted().items() if name not in ("backbone.name", "backbone.weights")
    }
    return named | {"backbone (its weights)": manifest.backbones.get(backbone_key(settings.backbone))}


def _described(info: DatasetInfo | None) -> str | None:
    if info is None:
        return None
    return f"{info.images:,} images of {len(info.classes)} classes (content {info.fingerprint[:8]})"


def changed_code(old: Record, new: Manifest) -> list[str]:
    """The user's modules that differ from those that trials have run. A study of the first format recorded none."""
    ran = set()
    for trial in old.trials:
        if trial.curve or trial.results:
            ran |= {*trial.settings.own_code(), *trial.tune.get("adapt.method", ())}
    changed = set()
    for reference in ran & old.manifest.code.keys() & new.code.keys():
        changed |= changed_modules(old.manifest.code[reference], new.code[reference])
    return sorted(changed)

"""Turning a trial in a study's record into an exported model."""

import logging
import os
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import yaml

from cdcls.errors import InputError, suggest
from cdcls.model import Backbone, Export, for_evaluation, is_export, write_export, write_onnx, write_timm
from cdcls.model.card import EpisodeScores, Origin
from cdcls.model.export import StoredPool
from cdcls.model.neighbours import TENSORS
from cdcls.storage import atomic_write, require_empty_folder, write_text
from cdcls.training import restore_model
from search.kinds import kind_of
from search.labels import folder_text
from search.record import Record, Trial
from search.record.copies import fetched
from search.record.datasets import exported_scale, exported_splits
from search.record.folder import HOW_TO_REPAIR, backbone_path, pool_key, read_arrays, training_path
from search.results.answer import answer_text
from search.results.cautions import cautions
from search.results.outcome import outcome_of
from search.results.sharing import without_paths
from search.schedule.verdict import OutcomeReader, accuracies
from search.study import Study

log = logging.getLogger(__name__)

_WRITERS: dict[str, Callable[[Export, Path], None]] = {
    "cdcls": write_export,
    "mlflow": write_export,
    "timm": write_timm,
    "onnx": write_onnx,
    "onnx-numeric": partial(write_onnx, numeric=True),
}


def export_folder(folder: Path, out: Path, number: int | None, format_name: str, target: str | None = None) -> Export:
    if format_name not in _WRITERS:
        raise InputError(f"{format_name!r} is no export format. {suggest(format_name, _WRITERS)}")
    require_empty_folder(out)
    if is_export(folder) and number is None and target is None:
        export = Export.open(folder)
    else:
        record = Record.open(folder)
        export = export_of(record, chosen_trial(record, number, target), target)
    with atomic_write(Path(os.path.abspath(out))) as draft:
        _WRITERS[format_name](export, draft)
    return export


def describe(export: Export) -> str:
    """What was exported, in a few words."""
    origin = export.origin
    if export.classes:
        return f"a classifier of {len(export.classes)} classes"
    if origin.trial is None:
        return "the model"
    return f"trial {origin.trial} ({origin.name}, seed {export.settings.train.seed})"


def chosen_trial(record: Record, number: int | None = None, target: str | None = None) -> Trial:
    """The trial with that number, or the best for that target, or the best model. An error says why there is none."""
    selecting = [name for name, info in record.manifest.targets.items() if "select" in info.parts]
    if target is not None and target not in selecting:
        raise InputError(
            f"--target: {record.address} has no target {target!r} with selection images. {suggest(target, selecting)}"
        )
    if number is not None:
        return record.trial(number)
    kind, export = kind_of(record), f"cdcls export {folder_text(record)} --out MODEL --trial"
    if not selecting:
        raise InputError(
            f"{record.address} has no selection images, so no trial is its best. Choose one:\n  {export} NUMBER"
        )
    if models := kind.models():
        if models.better_study:
            log.warning("The best model of the study %s scores higher.", Path(models.better_study).name)
        return record.trials[models.best if target is None else models.by_target[target]]
    if under_proxy := kind.best_trial():
        raise InputError(
            f"{record.address} has no model at full size yet, and its best trial so far ran under the proxy. "
            f"Let the study finish, or take that trial:\n  {export} {under_proxy.number}"
        )
    raise InputError(f"{record.address} has no best trial yet. Let one complete.")


def winning_seeds(record: Record) -> list[Trial]:
    """The seeds of the best settings whose weights were kept. If there are none, the best model stands in."""
    kept = [trial for trial in kind_of(record).best_seeds() if record.has_final_weights(trial) and not trial.proxy]
    return kept or [chosen_trial(record)]


def export_of(record: Record, trial: Trial, target: str | None = None) -> Export:
    """With a `target`, the export has the features and head that suit that one, and states its scores there alone."""
    manifest, settings, weights = record.manifest, trial.settings, record.weights_of(trial)
    if trial.state != "complete" or not record.has_final_weights(trial):
        reason = f"is {trial.state}"
        if trial.state == "complete":
            _name_lost_file(record, trial)
            kept = "the best model's" if manifest.study.keep == "best" else "those of controls, arms and leading trials"
            reason = f"has no weights, because `keep: {manifest.study.keep}` keeps only {kept}"
        raise InputError(
            f"Trial {trial.number} {reason}. To train it again, run:\n"
            f"  cdcls train {folder_text(record)} --trial {trial.number} --out NEW_FOLDER"
        )
    if target and (own := trial.results["select"].by_target.get(target)):
        settings = settings.replace(own.chosen)
    backbone = Backbone.open(fetched(backbone_path(record.folder, manifest.backbone(settings))))
    model, extras = restore_model(backbone, settings, weights and fetched(weights))
    scores = _scores(record, trial, target)
    origin = Origin(
        study=manifest.name,
        study_id=manifest.id,
        trial=trial.number,
        name=trial.name,
        kind=trial.kind,
        versions=manifest.launches[-1].versions,
        source_images=manifest.source.images if manifest.source else 0,
        source_classes=manifest.source.classes if manifest.source else [],
    )
    return Export(
        backbone=for_evaluation(model, settings).as_backbone(),
        image_size=model.image_size,
        block=model.block,
        settings=settings,
        evaluation=manifest.study.evaluation,
        extras=extras,
        scores=scores,
        origin=origin,
        splits=exported_splits(record, trained=settings.train.epochs > 0),
        scale=exported_scale(record),
        pools=_pools(record, trial, target) if settings.features.neighbours else {},
    )


def _pools(record: Record, trial: Trial, target: str | None) -> dict[str, StoredPool]:
    """The unlabelled images' features, for each target that the trial was chosen on."""
    selected, targets = trial.results.get("select"), record.manifest.targets
    if selected is None:
        return {}
    if selected.outcomes is None:
        raise InputError(f"{record.address} has lost the unlabelled images of trial {trial.number}. {HOW_TO_REPAIR}")
    arrays, own = read_arrays(record.file(selected.outcomes)), target in selected.by_target
    return {
        name: StoredPool(
            {each: torch.from_numpy(arrays[pool_key(targets, name, each, own=own)]) for each in TENSORS},
            targets[name].fingerprint,
        )
        for name in ([target] if target else selected.accuracies)
    }


def _scores(record: Record, trial: Trial, target: str | None) -> EpisodeScores:
    scores = EpisodeScores(score=trial.results["select"].best_score_on(target) if target else trial.score)
    for part, result in trial.results.items():
        if target is None:
            setattr(scores, part, result.accuracies)
            if result.uneven:
                setattr(scores, f"{part}_uneven", result.uneven)
        elif target in result.accuracies:
            own = result.by_target.get(target)
            setattr(scores, part, {target: own.accuracies if own else result.accuracies[target]})
    if "select" in trial.results and trial.tune and target is None:
        scores.last_cls_score = trial.results["select"].last_cls
    if scores.test and trial.results["test"].outcomes:
        outcomes = OutcomeReader(record, "test").of([trial], target_choice=target is not None)
        scores.intervals = accuracies({name: outcomes[name] for name in scores.test})
    if target is None and trial is kind_of(record).best_trial():
        scores.summary = without_paths(record, " ".join([answer_text(outcome_of(record)), *cautions(record)]))
    return scores


def _name_lost_file(record: Record, trial: Trial) -> None:
    training = record.training_of(trial)
    if training.key not in record.trainings:
        raise InputError(f"{training_path(record.folder, training.key)} is missing. {HOW_TO_REPAIR}")
    if training.weights and not record.file(training.weights).exists():
        raise InputError(f"{record.file(training.weights)} is missing. {HOW_TO_REPAIR}")


def write_best(record: Record, trial: Trial, folder: Path) -> None:
    """The trial's export, as a folder and as one file, and a study file that trains it again."""
    keys = {"source", "model", "targets", "trial", "evaluation", "imports", "clusters", "chosen_by"}
    study = study_of_trial(record, trial).model_dump(mode="json", include=keys, exclude_none=True)
    write_text(folder / "best.yaml", yaml.safe_dump(study, sort_keys=False, allow_unicode=True))
    write_export(export_of(record, trial), folder / "export")
    with zipfile.ZipFile(folder / "model.zip", "w") as archive:
        for path in sorted((folder / "export").iterdir()):
            archive.write(path, path.name)


def study_of_trial(record: Record, trial: Trial) -> Study:
    """A study with the trial's settings fixed, for `cdcls train`."""
    own = {"trial": trial.settings, "tune": trial.untuned, "clusters": trial.clusters}
    return record.manifest.study.without_variation(published={}, **own).taken_from(record.folder)

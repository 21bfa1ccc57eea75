"""Turning a trial in a study's record into an exported model."""

import os
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from cdcls.data import Scale
from cdcls.errors import InputError, suggest
from cdcls.model import Backbone, Export, for_evaluation, is_export, write_export, write_onnx, write_timm
from cdcls.storage import atomic_write, require_empty_folder, write_text
from cdcls.training import restore_model
from search.kinds import kind_of
from search.record import Record, Trial
from search.record.arrays import read_arrays
from search.record.folder import HOW_TO_REPAIR, backbone_path, target_path, training_path
from search.record.images import read_used_images
from search.results.cautions import cautions
from search.study import Study
from search.wording.next_steps import folder_text

# Among an export's splits: the images that trained it, and those that trained or chose what its study started from.
_EARLIER = "(training)"
_WRITERS: dict[str, Callable[[Export, Path], None]] = {
    "cdcls": write_export,
    "mlflow": write_export,
    "timm": write_timm,
    "onnx": write_onnx,
    "onnx-numeric": partial(write_onnx, numeric=True),
}


def export_folder(folder: Path, out: Path, number: int | None, format_name: str) -> Export:
    if format_name not in _WRITERS:
        raise InputError(f"{format_name!r} is no export format. {suggest(format_name, _WRITERS)}")
    require_empty_folder(out)
    if is_export(folder) and number is None:
        export = Export.open(folder)
    else:
        record = Record.open(folder)
        export = export_of(record, chosen_trial(record, number))
    with atomic_write(Path(os.path.abspath(out))) as draft:
        _WRITERS[format_name](export, draft)
    return export


def describe(export: Export) -> str:
    """What was exported, in a few words."""
    origin = export.origin
    if export.classes:
        return f"a classifier of {len(export.classes)} classes"
    if "trial" not in origin:
        return "the model"
    return f"trial {origin['trial']} ({origin.get('name')}, seed {export.settings.train.seed})"


def chosen_trial(record: Record, number: int | None) -> Trial:
    return winning_seeds(record)[0] if number is None else record.trial(number)


def winning_seeds(record: Record) -> list[Trial]:
    """The best trial with all its seeds, or an error that says why the study has none."""
    export = f"cdcls export {folder_text(record)} --out MODEL --trial"
    if not record.manifest.has("select"):
        raise InputError(
            f"{record.folder} has no selection images, so no trial is its best. Choose one yourself:\n  {export} NUMBER"
        )
    seeds = kind_of(record).best_seeds()
    if not seeds:
        raise InputError(f"{record.folder} has no best trial yet. Let one complete.")
    if seeds[0].proxy:
        raise InputError(
            f"{record.folder} has no confirmed winner yet, and its best trial so far ran under the proxy. "
            f"Let the study finish, or take that trial:\n  {export} {seeds[0].number}"
        )
    return seeds


def export_of(record: Record, trial: Trial) -> Export:
    manifest, settings, weights = record.manifest, trial.settings, record.weights_of(trial)
    if trial.state != "complete" or not record.has_final_weights(trial):
        reason = f"is {trial.state}"
        if trial.state == "complete":
            _name_lost_file(record, trial)
            kept = "the winner's" if manifest.study.keep == "best" else "those of controls, arms and leading trials"
            reason = f"has no weights, because `keep: {manifest.study.keep}` keeps only {kept}"
        raise InputError(
            f"Trial {trial.number} {reason}. To train it again, run:\n"
            f"  cdcls train {folder_text(record)} --trial {trial.number} --out NEW_FOLDER"
        )
    backbone = Backbone.open(backbone_path(record.folder, manifest.backbone(settings)))
    model, extras = restore_model(backbone, settings, weights)
    scores: dict[str, Any] = {part: result.accuracies for part, result in trial.results.items()}
    scores |= {f"{part}, uneven queries": each.uneven for part, each in trial.results.items() if each.uneven}
    scores["score"] = trial.score
    if "select" in trial.results and trial.tune:
        scores["score, last CLS token"] = trial.results["select"].last_cls
    if trial is kind_of(record).best_trial():
        opening = "The table is for this model alone. The study's answer, which follows, is for the mean of all seeds."
        scores["summary"] = " ".join([opening, *kind_of(record).answer(), *cautions(record)])
    origin = {
        "study": manifest.name,
        "study_id": manifest.id,
        "trial": trial.number,
        "name": trial.name,
        "kind": trial.kind,
        "versions": manifest.launches[-1].versions,
        "source_images": manifest.source.images if manifest.source else 0,
        "source_classes": manifest.source.classes if manifest.source else [],
    }
    encoder = for_evaluation(model, settings).as_backbone()
    described = scores, origin, _splits(record, trained=settings.train.epochs > 0), _scale(record)
    return Export(encoder, model.image_size, model.block, settings, manifest.study.evaluation, extras, *described)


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


def _scale(record: Record) -> Scale:
    """The export's pixel scale: the targets', or else the source's. It has none if the targets differ."""
    manifest = record.manifest
    scales = [info.scale for info in manifest.targets.values() if info.scale != Scale()]
    first, *others = scales or [manifest.source.scale if manifest.source else Scale()]
    return first if all(other == first for other in others) else Scale()


def _splits(record: Record, *, trained: bool) -> dict[str, Any]:
    splits: dict[str, Any] = {}
    for name, info in record.manifest.targets.items():
        arrays = read_arrays(target_path(record.folder, record.manifest, name))
        splits[name] = {"role": record.manifest.study.targets[name].role, "fingerprint": info.fingerprint} | {
            part: {"rows": arrays[part].tolist(), "digests": arrays["digests"][arrays[part]].astype(str).tolist()}
            for part in info.parts
        }
    used = read_used_images(record.folder, record.manifest)
    earlier = used.inherited | (used.source if trained else set())
    if earlier:
        splits[_EARLIER] = {"fingerprint": None, "select": {"digests": sorted(earlier)}}
    return splits

"""Making the record and the workers' files agree, after a kill, a partial copy or a damaged disk.

A file is removed only where the record names what replaced it, never because the record is silent about it.
"""

import logging
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cdcls.bucket import address_of, bucket_of
from cdcls.storage import remove
from search.record.copies import discard, expect, is_unfetched, publish
from search.record.entries import Training, Trial
from search.record.folder import Record, attempts, training_path
from search.record.lock import confirm_lease

log = logging.getLogger(__name__)


def is_intact(path: Path) -> bool:
    """Whether an .npz or .safetensors file has a readable index, which a truncated one has not."""
    if is_unfetched(path):  # a bucket stores an object whole or not at all
        return True
    if path.suffix == ".npz":
        return zipfile.is_zipfile(path)
    try:
        with safe_open(path, "np"):
            return True
    except (SafetensorError, FileNotFoundError):
        return False


def repair(record: Record) -> None:
    """Have the record forget what is lost, so that it is computed again when it is needed."""
    for path in record.unreadable:
        _report_lost(path)
        if path.exists():
            publish(path.replace(path.with_suffix(".damaged")))
            discard(path)
    for trial in record.trials:
        lost = [result for result in trial.results.values() if result.outcomes and not _check(record, result.outcomes)]
        for result in lost:
            result.outcomes = None
        if lost or trial.kind == "lost" or trial.state == "interrupted":  # on disk it may still say running
            record.save_trial(trial)
    for trial in {trial.training: trial for trial in record.trials if trial.training}.values():
        repair_training(record, trial)


def repair_training(record: Record, trial: Trial) -> None:
    """Have the trial's training name the latest of its checkpoints that is whole."""
    training = record.training_of(trial)
    sharing = [other for other in record.trials if other.training == training.key]
    curve = max([training.curve, *(other.curve for other in sharing)], key=len)
    lost = [name for name in (training.weights, training.optimizer) if name and not _check(record, name)]
    unrecorded = training.key not in record.trainings and bool(curve)
    outdated = bool(training.weights) and training.epoch < len(curve)
    if not (lost or unrecorded or outdated):
        return
    if unrecorded:
        _report_lost(training_path(record.folder, training.key))

    found = Training(key=training.key, curve=curve, error=training.error)
    numbers = {other.number for other in sharing}
    folders = {path for number, path in attempts(record.folder) if number in numbers}
    folders |= {record.file(training.weights).parent} if training.weights else set()
    for weights in (path for folder in sorted(folders) for path in folder.glob("weights-*.safetensors")):
        epoch = int(weights.stem.partition("-")[2])
        optimizer = weights.with_stem(f"optimizer-{epoch}")
        usable = is_intact(weights) and (epoch == trial.settings.train.epochs or is_intact(optimizer))
        if usable and found.epoch < epoch <= len(curve):
            found.epoch, found.weights = epoch, _name(record, weights)
            found.optimizer = _name(record, optimizer) if is_intact(optimizer) else None
    if found != training or unrecorded:
        record.save_training(found)


def delete_stale_files(record: Record) -> None:
    """Remove the workers' files that others have replaced, and drafts that a kill left behind."""
    confirm_lease(record.folder)
    named = {name for training in record.trainings.values() for name in (training.weights, training.optimizer)}
    named |= {result.outcomes for trial in record.trials for result in trial.results.values()}
    for pattern in (".*.partial", "*/.*.partial", "attempts/*/.*.partial", ".scratch"):
        for path in record.folder.glob(pattern):
            remove(path)
    for path in bucket.list(record.folder / "attempts") if (bucket := bucket_of(record.folder)) else ():
        expect(path)  # a worker may have died before it reported this
    for number, attempt in attempts(record.folder):
        for trial in record.trials[number : number + 1]:
            recorded = [attempt / f"outcomes-{part}.npz" for part, result in trial.results.items() if result.outcomes]
            if trial.training in record.trainings:
                recorded += attempt.glob("*.safetensors")
            for path in recorded:
                if _name(record, path) not in named and path.exists():
                    discard(path)
        if attempt.is_dir() and not any(attempt.iterdir()):
            attempt.rmdir()


def _name(record: Record, path: Path) -> str:
    return path.relative_to(record.folder).as_posix()


def _check(record: Record, name: str) -> bool:
    if not (whole := is_intact(record.file(name))):
        _report_lost(record.file(name))
    return whole


def _report_lost(path: Path) -> None:
    log.warning(
        "%s is missing or damaged. What the study needs of it is recovered or computed again.", address_of(path)
    )

"""Reading and writing a study's folder. Only the driver writes, and each file appears by an atomic rename."""

import json
import os
import time
import uuid
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel

from cdcls.bucket import address_of, is_address
from cdcls.errors import InputError
from cdcls.storage import atomic_write, refuse_address, write_text
from search.record.copies import discard, expect, fetched, publish
from search.record.entries import Cause, Training, Trial, TrialState
from search.record.lock import confirm_lease, has_driver, up_to_date
from search.record.manifest import Manifest
from search.record.migrate import FORMAT, migrated

Entry = TypeVar("Entry", bound=BaseModel)

HOW_TO_REPAIR = "Restore it from a copy, or run the study's command again, which computes again what it can."


def is_study(folder: Path) -> bool:
    return (_on_disk(folder) / "study.json").is_file()


def _on_disk(folder: Path) -> Path:
    return up_to_date(folder) if is_address(folder) else folder


def is_writable(folder: Path, *inside: str) -> bool:
    """Whether this user may change the folder, and those of the named paths in it that exist."""
    return all(os.access(path, os.W_OK) for path in (folder, *map(folder.joinpath, inside)) if path.exists())


def read_manifest(folder: Path) -> Manifest:
    refuse_address(folder := _on_disk(folder))
    if not is_study(folder):
        raise InputError(
            f"{address_of(folder)} is not a study's folder: it has no study.json. Give the --out of a search."
        )
    return _read(folder / "study.json", Manifest, "Restore it from a copy.")


def read_trial(folder: Path, number: int) -> Trial:
    return _read(_trial_path(folder, number), Trial)


def attempts(folder: Path) -> list[tuple[int, Path]]:
    """Each attempt's folder, after its trial's number."""
    named = ((path.name.partition("-")[0], path) for path in sorted((folder / "attempts").glob("*-*")))
    return [(int(number), path) for number, path in named if number.isdecimal()]


def new_attempt(trial: Trial) -> str:
    return f"attempts/{trial.number:04}-{uuid.uuid4().hex[:8]}"


def training_path(folder: Path, key: str) -> Path:
    return folder / "trainings" / f"{key}.json"


def backbone_path(folder: Path, digest: str) -> Path:
    return folder / "backbones" / f"{digest}.safetensors"


def target_path(folder: Path, manifest: Manifest, name: str) -> Path:
    """The file of a target's split. It is named by position, since a target's name may hold any character."""
    return folder / "targets" / f"{sorted(manifest.targets).index(name)}.npz"


class Record:
    """A study's folder in memory: its manifest, its trials and its trainings."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.trials: list[Trial] = []
        self.trainings: dict[str, Training] = {}
        self.unreadable: list[Path] = []  # files that `open` was told to do without
        self.listeners: list[Callable[[int], None]] = []  # told the number of each trial that is saved

    @property
    def address(self) -> str:
        """What a user calls the study. For one in a bucket, `folder` is only this machine's copy."""
        return address_of(self.folder)

    @classmethod
    def open(cls, folder: Path, *, driving: bool = False, lenient: bool = False) -> Self:
        """Read a study's folder. What a dead driver left running is read as interrupted.

        A trial's or a training's file that is missing or damaged is an error, unless `lenient`.
        """
        alive = not driving and has_driver(folder)  # asked first: a driver may finish while we read
        folder = up_to_date(folder)
        record = cls(folder, manifest := read_manifest(folder))
        numbers = [int(path.stem) for path in (folder / "trials").glob("*.json") if path.stem.isdecimal()]
        numbers += [number for verdict in manifest.verdicts for group in verdict.groups.values() for number in group]
        if lenient:  # a copy that was made while the study ran may have these alone
            numbers += [number for number, _ in attempts(folder)]
        for number in range(max(manifest.trial_count, 1 + max(numbers, default=-1))):
            trial = record._read_or_skip(_trial_path(folder, number), Trial, lenient=lenient)
            record.trials.append(trial or _lost_trial(manifest, number))
        for path in (folder / "trainings").glob("[!.]*.json"):
            if training := record._read_or_skip(path, Training, lenient=lenient):
                record.trainings[training.key] = training
        entries: list[Manifest | Trial] = [record.manifest, *record.trials]
        for entry in entries:
            if entry.state == "running" and not alive:
                entry.state = "interrupted"
        return record

    def _read_or_skip(self, path: Path, kind: type[Entry], *, lenient: bool) -> Entry | None:
        try:
            return _read(path, kind)
        except InputError:
            if not lenient:
                raise
            self.unreadable.append(path)
            return None

    def save_manifest(self) -> None:
        self.manifest.trial_count = len(self.trials)
        self._write(self.folder / "study.json", self.manifest)

    def save_trial(self, trial: Trial) -> None:
        self._write(_trial_path(self.folder, trial.number), trial)
        if trial.number == len(self.trials):
            self.trials.append(trial)
            self.save_manifest()
        for listener in self.listeners:
            listener(trial.number)

    def end_trial(self, trial: Trial, state: TrialState, error: str | None = None, cause: Cause = "error") -> None:
        trial.state, trial.ended = state, trial.ended or time.time()
        trial.error, trial.cause = error, cause if error else None
        self.save_trial(trial)

    def reopen_trial(self, trial: Trial) -> None:
        trial.state, trial.error, trial.cause, trial.ended = "waiting", None, None, None
        self.save_trial(trial)

    def save_training(self, training: Training) -> None:
        """Store the training, and then remove the files that it no longer names."""
        self._write(training_path(self.folder, training.key), training)
        before = self.trainings.get(training.key, training)
        self.trainings[training.key] = training
        for name in {before.weights, before.optimizer} - {training.weights, training.optimizer}:
            if name:
                discard(self.file(name))

    def _write(self, path: Path, entry: BaseModel) -> None:
        confirm_lease(self.folder)
        write_text(path, entry.model_dump_json(indent=1))
        publish(path, partial(confirm_lease, self.folder))

    def file(self, name: str) -> Path:
        """The path of a worker's file. It has to be inside the folder, which may have come from someone else."""
        parts = Path(name).parts
        if parts[:1] != ("attempts",) or ".." in parts:
            raise InputError(f"{self.address} names the file {name!r} outside attempts/. Restore it from a copy.")
        return self.folder / name

    def expect(self, *names: str | None) -> None:
        for name in filter(None, names):
            expect(self.file(name))

    def trial(self, number: int) -> Trial:
        """The trial whose number a user gave."""
        if not 0 <= number < len(self.trials):
            raise InputError(f"{self.address} has no trial {number}. `cdcls status {self.address}` lists them.")
        return self.trials[number]

    def training_of(self, trial: Trial) -> Training:
        return self.trainings.get(trial.training or "") or Training(key=trial.training or "")

    def weights_of(self, trial: Trial) -> Path | None:
        """The file with the trial's last epoch, if it trained to the end and the file was kept."""
        training = self.training_of(trial)
        if training.weights and training.epoch == trial.settings.train.epochs and self.file(training.weights).exists():
            return self.file(training.weights)
        return None

    def has_final_weights(self, trial: Trial) -> bool:
        """Whether the trial's model can be built: it needs no training, or its last epoch's file is there."""
        return not trial.settings.train.epochs or self.weights_of(trial) is not None


def _trial_path(folder: Path, number: int) -> Path:
    return folder / "trials" / f"{number:04}.json"


def _lost_trial(manifest: Manifest, number: int) -> Trial:
    gone = {
        "state": "dropped",
        "error": "because its file in trials/ was lost",
        "created": time.time(),
        "ended": time.time(),
    }
    return Trial.model_validate(
        {"number": number, "name": "lost", "kind": "lost", "settings": manifest.study.trial, "identity": ""} | gone
    )


def _read(path: Path, kind: type[Entry], remedy: str = HOW_TO_REPAIR) -> Entry:
    try:
        content = json.loads(path.read_bytes())
        if kind is Manifest and content["format"] > FORMAT:
            raise InputError(f"{address_of(path)} has format {content['format']}, from a newer cdcls. Upgrade cdcls.")
        return kind.model_validate(migrated(content) if kind is Manifest else content)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{address_of(path)} is missing. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{address_of(path)} is damaged, or not written by cdcls ({reason}). {remedy}") from None


# The record's array files: each target's split, and each query's outcome.


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)
    publish(path)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    path = fetched(path)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (FileNotFoundError, EOFError, ValueError, BadZipFile, zlib.error):
        raise InputError(f"{address_of(path)} is missing or damaged. {HOW_TO_REPAIR}") from None


def outcome_key(targets: Any, target: str, shot: int) -> str:
    return f"target{sorted(targets).index(target)}_shot{shot}"


def pool_key(targets: Any, target: str, tensor: str, *, own: bool) -> str:
    """Where the selection's outcomes have a tensor of a target's pool: with the trial's features, or its `own`."""
    return f"target{sorted(targets).index(target)}_pool_{tensor}{'_own' if own else ''}"

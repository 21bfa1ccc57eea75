"""Reading and writing a study's folder. Only the driver writes, and each file appears by an atomic rename."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from cdcls.errors import InputError
from cdcls.storage import remove, write_text
from search.record.entries import FORMAT, Head, Training, Trial
from search.record.lock import confirm_lease, has_driver

Entry = TypeVar("Entry", bound=BaseModel)


def is_study(folder: Path) -> bool:
    return (folder / "study.json").is_file()


def read_head(folder: Path) -> Head:
    if not is_study(folder):
        raise InputError(f"{folder} is not a study's folder: it has no study.json. Give the --out of a search.")
    return _read(folder / "study.json", Head)


def read_trial(folder: Path, number: int) -> Trial:
    return _read(_trial_path(folder, number), Trial)


def backbone_path(folder: Path, digest: str) -> Path:
    return folder / "backbones" / f"{digest}.safetensors"


def target_path(folder: Path, head: Head, name: str) -> Path:
    """Named by position among the sorted names, which may hold any character."""
    return folder / "targets" / f"{sorted(head.targets).index(name)}.npz"


class Record:
    def __init__(self, folder: Path, head: Head) -> None:
        self.folder, self.head = folder, head
        self.trials: list[Trial] = []
        self.trainings: dict[str, Training] = {}
        self.listeners: list[Callable[[int], None]] = []  # told the number of each trial that is saved

    @classmethod
    def open(cls, folder: Path, *, driving: bool = False) -> Self:
        """What a dead driver left running is read as interrupted."""
        alive = not driving and has_driver(folder)  # asked first: a driver may finish while we read
        record = cls(folder, read_head(folder))
        last = max(
            (int(path.stem) for path in (folder / "trials").glob("[0-9]*.json") if path.stem.isdecimal()), default=-1
        )
        record.trials = [read_trial(folder, number) for number in range(last + 1)]
        for path in (folder / "trainings").glob("[!.]*.json"):
            training = _read(path, Training)
            record.trainings[training.key] = training
        entries: list[Head | Trial] = [record.head, *record.trials]
        for entry in entries:
            if entry.state == "running" and not alive:
                entry.state = "interrupted"
        return record

    def save_head(self) -> None:
        self._write(self.folder / "study.json", self.head)

    def save_trial(self, trial: Trial) -> None:
        self._write(_trial_path(self.folder, trial.number), trial)
        if trial.number == len(self.trials):
            self.trials.append(trial)
        for listener in self.listeners:
            listener(trial.number)

    def save_training(self, training: Training) -> None:
        """The files that the training no longer names are removed, once the record says so."""
        self._write(self.folder / "trainings" / f"{training.key}.json", training)
        before = self.trainings.get(training.key, training)
        self.trainings[training.key] = training
        for name in {before.weights, before.optimizer} - {training.weights, training.optimizer}:
            if name:
                self.file(name).unlink(missing_ok=True)

    def _write(self, path: Path, entry: BaseModel) -> None:
        confirm_lease(self.folder)
        write_text(path, entry.model_dump_json(indent=1))

    def file(self, name: str) -> Path:
        """A worker's file that the record names. A folder that came from elsewhere must not reach outside."""
        parts = Path(name).parts
        if parts[:1] != ("attempts",) or ".." in parts:
            raise InputError(f"{self.folder} names the file {name!r} outside attempts/. Restore it from a copy.")
        return self.folder / name

    def training_of(self, trial: Trial) -> Training:
        return self.trainings.get(trial.training or "") or Training(key=trial.training or "")

    def weights_of(self, trial: Trial) -> Path | None:
        """The file with the trial's last epoch, if it trained to the end and the file was kept."""
        training = self.training_of(trial)
        if training.weights and training.epoch == trial.settings.train.epochs and self.file(training.weights).exists():
            return self.file(training.weights)
        return None

    def sweep(self) -> None:
        """Remove what workers wrote and the record does not name, and drafts that a kill left behind."""
        confirm_lease(self.folder)
        named = {name for training in self.trainings.values() for name in (training.weights, training.optimizer)}
        named |= {result.outcomes for trial in self.trials for result in trial.results.values()}
        for attempt in (self.folder / "attempts").glob("*"):
            files = list(attempt.glob("*"))
            unnamed = [path for path in files if path.relative_to(self.folder).as_posix() not in named]
            for path in [attempt] if len(unnamed) == len(files) else unnamed:
                remove(path)
        for pattern in (".*.partial", "*/.*.partial", ".scratch"):
            for path in self.folder.glob(pattern):
                remove(path)


def _trial_path(folder: Path, number: int) -> Path:
    return folder / "trials" / f"{number:04}.json"


def _read(path: Path, kind: type[Entry]) -> Entry:
    try:
        content = json.loads(path.read_bytes())
        if kind is Head and content["format"] > FORMAT:
            raise InputError(f"{path} has format {content['format']}, from a newer cdcls. Upgrade cdcls.")
        return kind.model_validate(content)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged, or not written by cdcls ({reason}). Restore it from a copy.") from None

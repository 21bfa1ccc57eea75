"""The commands as functions. Each imports what it needs when it is called."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import optuna
    import pandas as pd

PathLike = str | os.PathLike[str]


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    address: str | None = None,
    accept_code: bool = False,
    reuse: Iterable[PathLike] | PathLike = (),
) -> dict[str, Any]:
    """Run, resume or extend a search or an ablation, and return its `status`.

    `study` is a file, a shipped study, or a mapping with a file's keys. Overrides are `KEY=VALUE`, or a mapping.
    """
    from search.launch.driver import drive
    from search.launch.requested_study import requested_study
    from search.study.yaml_reader import plain

    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in plain(overrides).items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    reusable = [Path(reuse)] if isinstance(reuse, str | os.PathLike) else [Path(each) for each in reuse]
    loaded = requested_study(plain(study) if isinstance(study, Mapping) else os.fspath(study), Path(out), overrides)
    drive(loaded, Path(out), address=address, accept_code=accept_code, reuse=reusable)
    return status(out)


def status(folder: PathLike) -> dict[str, Any]:
    """What `cdcls status --json` prints."""
    from search.record import Record
    from search.results.status import status_of

    return status_of(Record.open(Path(folder)))


def trials(folder: PathLike) -> "pd.DataFrame":
    """A row per trial. `curve` has a mapping per epoch, and each searched or tuned setting has a column."""
    from search.record import Record
    from search.results.status import trials_frame

    return trials_frame(Record.open(Path(folder)))


def optuna_study(folder: PathLike, storage: str | None = None) -> "optuna.Study":
    """The searched trials as they are now. With a storage such as `sqlite:///study.db`, optuna-dashboard opens it."""
    from search.record import Record
    from search.schedule.sampler import Sampler

    return Sampler(Record.open(Path(folder))).stored_study(storage)


def export(
    folder: PathLike, out: PathLike, *, trial: int | None = None, target: str | None = None, format: str = "cdcls"
) -> Path:
    """Write a study's best model, its best for one target, another trial, or an existing export to `out`."""
    from search.exporting import export_folder

    export_folder(Path(folder), Path(out), trial, format, target)
    return Path(out)

"""The commands as functions. Each imports what it needs when it is called."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def run(
    study: PathLike,
    out: PathLike,
    *,
    overrides: Iterable[str] = (),
    address: str | None = None,
    accept_code: bool = False,
) -> dict[str, Any]:
    """Run, resume or extend a search or an ablation, and return its `status`. Overrides are `KEY=VALUE`."""
    from search.launch.driver import drive
    from search.launch.request import requested_study

    drive(requested_study(os.fspath(study), Path(out), overrides), Path(out), address=address, accept_code=accept_code)
    return status(out)


def status(folder: PathLike) -> dict[str, Any]:
    """What `cdcls status --json` prints."""
    from search.record import Record
    from search.results.summary import status_of

    return status_of(Record.open(Path(folder)))


def export(folder: PathLike, out: PathLike, *, trial: int | None = None, format: str = "cdcls") -> Path:
    """Write a study's best trial, another trial, or an existing export to `out`, as cdcls, timm or onnx."""
    from search.exporting import export_folder

    export_folder(Path(folder), Path(out), trial, format)
    return Path(out)

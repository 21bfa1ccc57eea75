"""The record's array files: each target's split, and each query's outcome."""

import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from cdcls.errors import InputError
from cdcls.storage import atomic_write
from search.record.folder import HOW_TO_REPAIR


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (FileNotFoundError, EOFError, ValueError, BadZipFile, zlib.error):
        raise InputError(f"{path} is missing or damaged. {HOW_TO_REPAIR}") from None


def outcome_key(targets: Any, target: str, shot: int) -> str:
    return f"target{sorted(targets).index(target)}_shot{shot}"

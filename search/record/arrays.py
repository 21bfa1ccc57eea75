"""The record's array files: each target's split, and each query's outcome."""

from pathlib import Path
from typing import Any

import numpy as np

from cdcls.storage import staged


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with staged(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def outcome_key(targets: Any, target: str, shot: int) -> str:
    return f"target{sorted(targets).index(target)}_shot{shot}"

"""A mapping from Python, as a study file would hold it."""

import json
import os
from collections.abc import Mapping
from typing import Any

from cdcls.errors import InputError


def plain(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that has only dictionaries, lists, text and numbers."""
    return dict(json.loads(json.dumps(mapping, default=_convert)))


def _convert(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise InputError(f"A study cannot hold {value!r}. Give a number, text, a path, a list or a mapping.")

"""A report or an export is passed on to others. It names no local path, and no image: that may be a patient's name."""

import os
import re
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from search.record import Record

Content = TypeVar("Content")

_ABSOLUTE_PATH = r"(?<![\w./:<-])(?:/[^/\s'\"`,;()<>]+)+/(?=[^/\s])"  # up to its last name


def without_paths(record: Record, content: Content) -> Content:
    """The content with each path in its texts cut to its last name. An image's path is cut to its dataset's name."""
    study = record.manifest.study
    datasets = [spec.path for spec in (study.source, *study.targets.values()) if spec and os.path.isabs(spec.path)]
    known = [os.path.abspath(record.folder), *re.findall(r'"(/[^"]+)"', study.model_dump_json())]
    folders = sorted({os.path.dirname(path) + "/" for path in known} - {"//"}, key=len, reverse=True)

    def cut(text: str) -> str:
        if "/" not in text:
            return text
        for path in datasets:
            text = re.sub(f"({re.escape(path)})" + r"/.*?\.\w{2,5}\b", r"an image of \1", text)
        for folder in folders:  # unlike the pattern, these may have spaces
            text = text.replace(folder, "")
        return re.sub(_ABSOLUTE_PATH, "", text)

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return cut(value)
        if isinstance(value, dict):
            return {walk(key): walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(*map(walk, value)) if hasattr(value, "_fields") else type(value)(map(walk, value))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{field.name: walk(getattr(value, field.name)) for field in fields(value)})
        return value

    return walk(content)

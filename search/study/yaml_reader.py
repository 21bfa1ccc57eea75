"""YAML as people mean it: `1e-4` is a number, `no` and `007` are text, and a repeated key is a mistake.

No loader does that: YAML 1.2 too reads the names `007`, `1_0` and `2024-01-01` as 7, 10 and a date.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cdcls.errors import InputError
from cdcls.storage import decode_text

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # after aliases are expanded


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, so it is no study. `cdcls spaces paper` prints one.")
    return parse_yaml(decode_text(raw, path, "Save the study as UTF-8."), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    text = re.sub(r"(?m)^[ \u00a0]+|(?<=[:,])\u00a0", lambda spaces: " " * len(spaces[0]), text)  # pasted from the web
    text = "\n".join(line.rstrip(" \t\u00a0") for line in text.split("\n"))
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # before composing, which recurses
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(
                    f"{origin} is nested more than {MAX_DEPTH} levels deep, and a study needs only five. Check its "
                    "indentation and brackets."
                )
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        problem = str(error.problem)
        remedy = "Use spaces, not tabs." if "'\\t'" in problem else "Check its indentation, brackets and quotes."
        raise InputError(f"{origin}, line {line}: {problem}. {remedy}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not a text file. Give a study in YAML.") from None
    return root and _Builder(origin).build(root, 0)


def parse_scalar(text: str) -> Any:
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,30})", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


class _Builder:
    def __init__(self, origin: str) -> None:
        self.origin, self.values = origin, 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(
                node,
                f"with its YAML aliases expanded, the study has more than {MAX_VALUES:,} values or {MAX_DEPTH} "
                "levels. Use fewer aliases or shorter lists",
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else parse_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key has to be a name. Put quotes around it")
            value = self.build(item, depth + 1)
            if key.value in own:
                raise self._error(key, f"duplicate key {key.value!r}. Keep one of the two")
            if key.value != "<<":
                own[key.value] = value
                continue
            for mapping in value if isinstance(value, list) else [value]:
                if not isinstance(mapping, dict):
                    raise self._error(key, "<< merges mappings only. Give it the alias of one")
                inherited = mapping | inherited
        return inherited | own

    def _error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.origin}, line {node.start_mark.line + 1}: {message}.")


# A mapping from Python, as a study file would hold it.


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

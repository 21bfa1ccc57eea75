"""The benchmark's JSON file lists: `label_names`, `image_names` and `image_labels`."""

import json
import re
from pathlib import Path

from cdcls.data.labels.cells import MAX_BYTES, read_label_bytes, read_label_text, suffix_of
from cdcls.data.labels.image_paths import Listed, locate
from cdcls.data.spec import DataSpec, Listing
from cdcls.data.tree import Tree
from cdcls.errors import InputError


def is_file_list(file: Path) -> bool:
    """Whether a file is one of the benchmark's JSON lists. Zero bytes are skipped, so that UTF-16 matches too."""
    if suffix_of(file) != ".json" or file.stat().st_size > MAX_BYTES:
        return False
    return b'"image_names"' in read_label_bytes(file).replace(b"\0", b"")


def read_file_list(file: Path, spec: DataSpec, tree: Tree) -> Listing:
    text = read_label_text(file, spec.encoding)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Write or copy it again.") from None
    fields = content if isinstance(content, dict) else {}
    paths, labels, names = (fields.get(key) for key in ("image_names", "image_labels", "label_names"))
    if not (isinstance(paths, list) and isinstance(labels, list) and len(paths) == len(labels)):
        raise InputError(f"{file} needs the lists image_names and image_labels, of equal length. Write it again.")
    labels = [_label(file, label) for label in labels]
    name_of = _label_names(set(labels), names if isinstance(names, list) else [])
    rows = [
        Listed(str(path).strip(), name_of[label], None, f"entry {number}")
        for number, (path, label) in enumerate(zip(paths, labels, strict=True), start=1)
    ]
    return locate(rows, file, spec, tree, f"file list {file}", search_parent=True)


def _label(file: Path, label: object) -> int | str:
    if re.fullmatch(r"(0|-?[1-9][0-9]{0,18})(\.0)?", str(label)):
        return int(str(label).removesuffix(".0"))
    if not isinstance(label, str):
        raise InputError(f"{file}: the label {label!r} is neither a whole number nor a name. Give each image one.")
    return label


def _label_names(labels: set[int | str], names: list[object]) -> dict[int | str, str]:
    """Each image's class name.

    Labels index the names, or count on from another split's labels, or are all that there is.
    """
    numbers = sorted(label for label in labels if isinstance(label, int))
    if len(numbers) == len(labels) and len(set(map(str, names))) == len(names):
        if all(0 <= number < len(names) for number in numbers):
            return {number: str(names[number]) for number in numbers}
        if len(numbers) == len(names):
            return dict(zip(numbers, map(str, names), strict=True))
    return {label: str(label) for label in labels}

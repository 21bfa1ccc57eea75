"""Which of a folder's files hold its labels, and reading them."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from cdcls.data.cells import (
    JSON_SUFFIXES,
    MAX_BYTES,
    TABLE_SUFFIXES,
    parse_json,
    read_label_bytes,
    read_label_text,
    suffix_of,
)
from cdcls.data.image_paths import Listed, locate
from cdcls.data.packed import PICKLE_SUFFIXES, read_npz, read_parquet, read_pickle
from cdcls.data.spec import DataSpec, Listing
from cdcls.data.tables import LabelTable, NoImages, NotUnderstood, open_table, read_table
from cdcls.data.tree import Tree, choose_split, only
from cdcls.errors import InputError


@dataclass
class LabelFiles:
    recognised: list[Path] = field(default_factory=list)  # of the most specific kind present
    guessed: list[Path] = field(default_factory=list)  # tables in which nothing is called a label
    complaints: list[str] = field(default_factory=list)  # about tables that were not understood
    has_unread_table: bool = False  # one of those lists images


def find_label_files(files: list[Path], spec: DataSpec, tree: Tree, *, packed: bool) -> LabelFiles:
    """The files that may hold labels. With `packed`, also those that hold images themselves."""
    found, tables = LabelFiles(), []
    lists = [file for file in files if _is_file_list(file)]
    for file in files:
        suffix = suffix_of(file)
        if "submission" in file.name.lower():
            continue  # a competition's sample submission has made-up labels
        try:
            if suffix in TABLE_SUFFIXES and file not in lists:
                tables.append(open_table(file, spec, tree))
        except NoImages as error:
            if suffix not in (".txt", *JSON_SUFFIXES):
                found.complaints.append(str(error))
        except InputError as error:
            if not isinstance(error, NotUnderstood) and suffix != ".json":  # which is as likely some tool's settings
                raise
            found.complaints.append(str(error))
            found.has_unread_table |= suffix not in (".txt", ".json")
    found.guessed = [table.file for table in tables if table.guessed]
    kinds = [{".parquet"}, PICKLE_SUFFIXES, {".npz"}]
    archives = [[file for file in files if packed and file.suffix.lower() in suffixes] for suffixes in kinds]
    by_preference = [lists, _best([table for table in tables if not table.guessed]), *archives]
    found.recognised = next((files for files in by_preference if files), [])
    return found


def _best(tables: list[LabelTable]) -> list[Path]:
    def rank(table: LabelTable) -> tuple[bool, bool, int]:
        kind = ["ChestX", "one-hot", "HAM10000", "table"].index(table.kind)
        return table.by_content, suffix_of(table.file) in JSON_SUFFIXES, kind

    first = min(map(rank, tables), default=None)
    best = [table for table in tables if rank(table) == first]
    files = [table.file for table in best]
    return files[-1:] if best and best[0].kind == "ChestX" else files  # 2017's and 2020's have the same findings


def read_label_files(folder: Path, files: list[Path], spec: DataSpec, tree: Tree, as_source: bool) -> Listing:
    """The wanted split of a folder's label files."""
    default = "test" if _is_file_list(files[0]) and not as_source else "train"  # the authors' targets are novel.json
    chosen, spec, notes = choose_split(folder, files, spec, default)
    listing = read_files(chosen, spec, tree)
    listing.notes += notes
    return listing


def read_files(files: list[Path], spec: DataSpec, tree: Tree) -> Listing:
    """One file, or the shards of a parquet file."""
    suffix = suffix_of(files[0])
    file = files[0] if suffix == ".parquet" else only(files[0].parent, files)
    if _is_file_list(file):
        listing = _read_file_list(file, spec, tree)
    elif suffix in TABLE_SUFFIXES:
        listing = read_table(file, spec, tree)
    elif suffix == ".npz":
        listing = read_npz(file, spec)
    elif suffix == ".parquet":
        listing = read_parquet(files, spec)
    elif suffix in PICKLE_SUFFIXES:
        listing = read_pickle(file, spec)
    else:
        raise InputError(
            f"{file} is not a dataset. Give a folder (unpack an archive first), or a .csv, .tsv, .txt, .xlsx, .json, "
            ".jsonl, .parquet, .npz or .pkl file."
        )
    _drop_unlabelled(listing)
    return listing


def _drop_unlabelled(listing: Listing) -> None:
    """The label -1 means "no label", unless it is one of two, as beside 1, or one of several below zero."""
    labels = {entry.label.removesuffix(".0") for entry in listing.entries}
    if len(labels) > 2 and [label for label in labels if label.startswith("-")] == ["-1"]:
        listing.problems += [
            f"{entry.path} has the label -1, which stands for none; give it one, or rename -1 if it is a class"
            for entry in listing.entries
            if entry.label.startswith("-")
        ]
        listing.entries = [entry for entry in listing.entries if not entry.label.startswith("-")]


def _is_file_list(file: Path) -> bool:
    """Whether a file is one of the benchmark's JSON lists. Zero bytes are skipped, so that UTF-16 matches too."""
    if suffix_of(file) != ".json" or file.stat().st_size > MAX_BYTES:
        return False
    return b'"image_names"' in read_label_bytes(file).replace(b"\0", b"")


def _read_file_list(file: Path, spec: DataSpec, tree: Tree) -> Listing:
    content = parse_json(read_label_text(file, spec.encoding), str(file))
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
    """Each label's class name. Labels index the names, or count on from another split's, or are all that there is."""
    numbers = sorted(label for label in labels if isinstance(label, int))
    if len(numbers) == len(labels) and len(set(map(str, names))) == len(names):
        if all(0 <= number < len(names) for number in numbers):
            return {number: str(names[number]) for number in numbers}
        if len(numbers) == len(names):
            return dict(zip(numbers, map(str, names), strict=True))
    return {label: str(label) for label in labels}

"""Which of a folder's files hold its labels, and reading them."""

from dataclasses import dataclass, field
from pathlib import Path

from cdcls.data.labels.cells import JSON_SUFFIXES, TABLE_SUFFIXES, suffix_of
from cdcls.data.labels.file_lists import is_file_list, read_file_list
from cdcls.data.labels.tables import LabelTable, NoImages, NotUnderstood, open_table, read_table
from cdcls.data.named_splits import choose_split, only
from cdcls.data.packed import PICKLE_SUFFIXES, read_npz, read_parquet, read_pickle
from cdcls.data.spec import DataSpec, Listing
from cdcls.data.tree import Tree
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
    lists = [file for file in files if is_file_list(file)]
    for file in files:
        suffix = suffix_of(file)
        if spec.uses_heuristics and "submission" in file.name.lower():
            continue  # a competition's sample submission has made-up labels
        if suffix in JSON_SUFFIXES and not spec.uses_heuristics:
            continue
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
    kinds = [{".parquet"}, PICKLE_SUFFIXES]
    if spec.uses_heuristics:
        kinds.append({".npz"})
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
    default = "test" if is_file_list(files[0]) and not as_source else "train"  # the authors' targets are novel.json
    chosen, spec, notes = choose_split(folder, files, spec, default)
    listing = read_files(chosen, spec, tree)
    listing.notes += notes
    return listing


def read_files(files: list[Path], spec: DataSpec, tree: Tree) -> Listing:
    """One file, or the shards of a parquet file."""
    suffix = suffix_of(files[0])
    file = files[0] if suffix == ".parquet" else only(files[0].parent, files)
    if suffix in TABLE_SUFFIXES and not is_file_list(file):
        return read_table(file, spec, tree)
    if suffix == ".npz":
        return read_npz(file, spec)
    if spec.split:
        raise InputError(f"{file} is not divided into splits. Leave out the split {spec.split!r}.")
    if suffix == ".json":
        return read_file_list(file, spec, tree)
    if suffix == ".parquet":
        return read_parquet(files, spec)
    if suffix in PICKLE_SUFFIXES:
        return read_pickle(file)
    raise InputError(
        f"{file} is not a dataset. Give a folder (unpack an archive first), or a .csv, .tsv, .txt, .xlsx, .json, "
        ".jsonl, .parquet, .npz or .pkl file."
    )

"""Label tables: a user's own, a tool's export, ISIC's one-hot file, HAM10000's metadata and ChestX's findings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from cdcls.data.cells import SPACES, Rows, candidate_parsers, encoding_notes, suffix_of
from cdcls.data.image_paths import Listed, locate, named_images
from cdcls.data.public_sets import CHEST_FINDINGS
from cdcls.data.spec import DataSpec, Listing
from cdcls.data.tree import Tree, are_splits, is_image, stem_of
from cdcls.errors import InputError, counted, first_few, suggest

_HEADER_WITHIN = 50  # rows; above it there may be titles
_MOST_SPLITS = 10
_ANSWERS = ("choice", "choices")  # what annotation tools call a label
_JSON_LIST_OR_OBJECT = re.compile(r'\[".*", ?".*"\]|\[?\{".*\}\]?')


def _identifiers(nouns: str, endings: str = "id uid no nr num number code") -> str:
    return " ".join(noun + ending for noun in nouns.split() for ending in endings.split())


# Column names in lower case without punctuation. A name of an earlier tier beats any of a later one.
_TIERS = {
    "path": [
        "path filepath imagepath imgpath relativepath relpath fullpath",
        "file filename fname imagefile imagefilename imagename imgname image img imageindex photo picture",
        "imageid imgid isicid",
        "id name",
    ],
    "label": [
        "label class classname labelname category diagnosis dx findinglabels labels species",
        "target y classid labelid",
    ],
    "group": [
        "group groupid patient patientid subject subjectid",
        "participant " + _identifiers("patient pat subject participant donor") + " patientname",
        "lesion lot " + _identifiers("lesion lot group"),
        _identifiers("case specimen slide video studyinstance"),
    ],
    "split": ["split"],
}


class NotUnderstood(InputError):
    """No column of labels was found."""


class NoImages(NotUnderstood):
    """No column of images was found either, so the file may be about something else."""


@dataclass
class LabelTable:
    file: Path
    kind: str
    header: list[str]
    columns: dict[str, int]
    read: Callable[[], Rows]
    start: int  # the first row below the header
    by_content: bool = False  # the header alone did not tell the columns
    guessed: bool = False  # not even that of the labels

    def rows(self) -> Rows:
        return islice(self.read(), self.start, None)

    def free_columns(self, most: float) -> dict[int, set[str]]:
        """The values of the columns that have no role yet, and at most so many different values."""
        values: dict[int, set[str]] = {i: set() for i in range(len(self.header)) if i not in self.columns.values()}
        for _, row in self.rows():
            for column in values:
                values[column].update(filter(None, row[column : column + 1]))
            values = {column: found for column, found in values.items() if len(found) <= most}
            if not values:
                break
        return values


def open_table(file: Path, spec: DataSpec, tree: Tree) -> LabelTable:
    """Find the delimiter or the sheet, the header and the columns."""
    parsers = candidate_parsers(file, spec.encoding)
    workbook = suffix_of(file) == ".xlsx"
    if workbook and spec.sheet is not None:
        if spec.sheet not in parsers:
            raise NoImages(f"{file} has no sheet {spec.sheet!r}. {suggest(spec.sheet, parsers)}")
        parsers = {spec.sheet: parsers[spec.sheet]}
    images = Tree(named_images(file, spec)) if spec.images else tree
    tables = {way: table for way, read in parsers.items() if way != SPACES and (table := _by_header(file, read, spec))}
    if not any(_lists_images(table, images) for table in tables.values()):
        found = ((way, table) for way, read in parsers.items() if (table := _by_content(file, read, spec, images)))
        tables = dict(found if workbook else islice(found, 1)) or tables
    if workbook and len(tables) > 1:
        raise InputError(f"{file} has labels on the sheets {first_few(tables)}. Name one with --sheet or `sheet:`.")
    if tables:
        return next(iter(tables.values()))
    top = [row for way, read in parsers.items() if way != SPACES for row in _top(read())[:5]]
    raise NoImages(_no_header(file, max(top, key=len, default=[]), spec))


def read_table(file: Path, spec: DataSpec, tree: Tree) -> Listing:
    table = open_table(file, spec, tree)
    _find_split_column(table)
    listed, notes = _read_rows(table, spec)
    if table.kind == "one-hot" and "group" not in table.columns and spec.group_column != "none":
        lesions = _lesions_near(file, tree)
        listed = [row._replace(group=lesions.get(Path(row.path).stem)) for row in listed]
    if table.by_content and "label" in table.columns:
        path, label = (table.header[table.columns[role]] for role in ("path", "label"))
        notes.append(
            f"{file.name}: the images are taken from the column {path!r}, and the labels from {label!r}. "
            "If that is wrong, name them with --path-column and --label-column."
        )
    name = "table" if table.kind == "table" else f"{table.kind} table"
    listing = locate(listed, file, spec, tree, f"{name} {file}", search_parent=table.kind != "table")
    listing.labels_from = "table" if table.kind == "table" else None
    listing.notes += notes
    return listing


def key_of(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def find_columns(file: Path, header: list[str], spec: DataSpec) -> dict[str, int]:
    """The position of each role's column. A header needs a path column; without one the result is empty."""
    keys = [key_of(name) for name in header]
    named = {"path": spec.path_column, "label": spec.label_column, "group": spec.group_column}
    claimed = {key_of(name) for name in named.values() if name}
    columns: dict[str, int] = {}
    for role, tiers in _TIERS.items():
        name = named.get(role)
        if role == "group" and name == "none":
            continue
        wanted = [{key_of(name)}] if name else [set(tier.split()) - claimed for tier in tiers]
        by_tier = filter(None, ([i for i, key in enumerate(keys) if key in tier] for tier in wanted))
        found = next(by_tier, [])
        if len(found) > 1:
            raise InputError(_which_column(file, role, [header[i] for i in found]))
        if found:
            columns[role] = found[0]
            if role == "group" and (others := next(by_tier, None)):
                columns["second group"] = others[0]  # such as the lesion, for rows that name no patient
        elif role == "path":
            return {}
        elif role == "group" and name and "label" in columns:
            raise InputError(f"{file} has no column {name!r}. {suggest(name, header)}")
    return columns


def _which_column(file: Path, role: str, names: list[str]) -> str:
    return (
        f"{file}: the columns {first_few(map(repr, names), 8)} could each hold the {role}. "
        f"Name one with --{role}-column (in a study, `{role}_column:`), or rename the others."
    )


def _names_an_image(cell: str, images: Tree) -> bool:
    stem = stem_of(cell.partition("?")[0]).casefold()
    forms = (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem))
    return is_image(cell) or is_image(cell.partition("?")[0]) or not images.stems.isdisjoint(forms)


def _image_columns(rows: list[list[str]], images: Tree) -> tuple[list[int], int]:
    """The columns that name another image in most rows, and the first such row.

    File names go before numbers that happen to be an image's name.
    """
    columns = list(zip_longest(*(row if len(row) > 1 else [] for row in rows), fillvalue=""))
    for test in (is_image, lambda cell: _names_an_image(cell, images)):
        if found := [i for i, cells in enumerate(columns) if sum(map(test, set(cells))) >= max(len(rows) / 2, 2)]:
            return found, list(map(test, columns[found[0]])).index(True)
    return [], 0


def _top(rows: Rows) -> list[list[str]]:
    return [row for _, row in islice(rows, _HEADER_WITHIN + 1)]


def _no_header(file: Path, start: list[str], spec: DataSpec) -> str:
    message = (
        f"{file} has no header with the columns {spec.path_column or 'path'!r} and {spec.label_column or 'label'!r}; "
        f"it starts with {first_few((repr(cell[:40]) for cell in start), 8) or 'nothing'}. Add a header, "
        "or name the columns with --path-column and --label-column (in a study, `path_column:`, `label_column:`)."
    )
    return " ".join([message, *encoding_notes(file, spec.encoding)])


def _lists_images(table: LabelTable, images: Tree) -> bool:
    column = table.columns["path"]
    return any(_names_an_image(cell, images) for row in _top(table.rows()) for cell in row[column : column + 1])


def _by_header(file: Path, read: Callable[[], Rows], spec: DataSpec) -> LabelTable | None:
    top = _top(read())
    for position, header in enumerate(top[:_HEADER_WITHIN]):
        columns = find_columns(file, header, spec)
        if kind := _kind(header, columns, top[position + 1 :], spec):
            return LabelTable(file, kind, header, columns, read, position + 1)
    return None


def _by_content(file: Path, read: Callable[[], Rows], spec: DataSpec, images: Tree) -> LabelTable | None:
    """A table whose paths are in the column that names images, and its labels in the only one that divides them."""
    top = _top(read())
    paths, first = _image_columns(top, images)
    if not paths:
        return None
    above = [i for i in range(first) if len(top[i]) >= len(top[first])]
    position = max(above, key=lambda i: sum(map(bool, top[i])), default=None)
    titles, start = ([""] * len(top[first]), first) if position is None else (top[position], position + 1)
    header = [title or str(number) for number, title in enumerate(titles, start=1)]

    if (known := find_columns(file, header, spec).get("path")) not in paths:
        if spec.path_column or max(paths) >= len(header):
            return None
        if len(paths) > 1:
            raise NotUnderstood(_which_column(file, "path", [header[i] for i in paths]))
        known = paths[0]
    columns = find_columns(file, header, spec.model_copy(update={"path_column": header[known]}))
    kind = _kind(header, columns, top[start:], spec)
    table = LabelTable(file, kind or "table", header, columns, read, start, by_content=True)
    if not kind and spec.label_column:
        raise NotUnderstood(_no_header(file, top[position or 0], spec))
    if not kind:
        _find_split_column(table)
        answers = [i for i, name in enumerate(header) if key_of(name) in _ANSWERS and i not in columns.values()]
        free = table.free_columns(most=sum(1 for _ in table.rows()) / 2)  # a class has two rows or more on average
        labels = answers or [i for i, values in free.items() if len(values) > 1]
        if len(labels) != 1:
            several = _which_column(file, "label", [header[i] for i in labels])
            raise NotUnderstood(several if labels else _no_header(file, top[position or 0], spec))
        columns["label"], table.guessed = labels[0], not answers
    return table


def _find_split_column(table: LabelTable) -> None:
    """Find the column whose values are the names of splits, whatever it is called."""
    if "split" in table.columns:
        return
    found = [column for column, values in table.free_columns(_MOST_SPLITS).items() if are_splits(values)]
    if len(found) > 1:
        names = first_few(repr(table.header[i]) for i in found)
        raise InputError(f"{table.file}: the columns {names} could each hold the split. Rename one of them to 'split'.")
    if found:
        table.columns["split"] = found[0]


def _kind(header: list[str], columns: dict[str, int], rows: list[list[str]], spec: DataSpec) -> str | None:
    keys = set(map(key_of, header))
    if "label" in columns:
        chest = {"imageindex", "findinglabels"} <= keys and not spec.label_column
        return "ChestX" if chest else "HAM10000" if {"lesionid", "imageid", "dx"} <= keys else "table"
    flags = _flags(rows[0], header, columns) if columns and rows and not spec.label_column else {}
    return "one-hot" if len(flags) > 1 and None not in flags.values() else None


def _flags(row: list[str], header: list[str], columns: dict[str, int]) -> dict[str, bool | None]:
    """A one-hot row's cells by class; None where one is neither 0 nor 1."""
    cells = {
        name: cell
        for i, (name, cell) in enumerate(zip(header, row, strict=False))
        if name and i not in columns.values()
    }
    return {name: cell[0] == "1" if re.fullmatch(r"[01]([.,]0*)?", cell) else None for name, cell in cells.items()}


def _cells(table: LabelTable) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by role."""
    width = len(table.header)
    for line, row in table.rows():
        # ChestX's header has commas of its own, which spreadsheets quote or drop.
        if any(row[width:]) and table.kind != "ChestX":
            raise InputError(
                f"{table.file}, line {line} has {len(row)} cells under a header of {width}: "
                f"{first_few(map(repr, row))}. Put quotes around a value that contains the delimiter."
            )
        row += [""] * (width - len(row))
        cells = {role: row[position] for role, position in table.columns.items()}
        if table.kind == "one-hot":
            flags = _flags(row, table.header, table.columns)
            marked = [name for name, flag in flags.items() if flag is not False]
            cells["label"] = marked[0] if len(marked) == 1 and flags[marked[0]] else ""
        if row != table.header:
            yield line, cells


def _read_rows(table: LabelTable, spec: DataSpec) -> tuple[list[Listed], list[str]]:
    """The rows, and notes."""
    listed, dropped = [], Counter[str]()
    for line, cells in _cells(table):
        path, label, problem = cells["path"], cells["label"], None
        if table.kind == "ChestX" and label not in CHEST_FINDINGS:
            dropped["with several findings" if "|" in label else label or "without a label"] += 1
            continue
        if "\n" in path + label:
            raise InputError(
                f"{table.file}, line {line}: a path or label runs over several lines. Look for an unclosed quote."
            )
        if not path:
            problem = "the row has no path; add one, or delete the row"
        elif not label and table.kind == "one-hot":
            problem = f"{path} needs exactly one class marked 1"
        elif not label:
            problem = f"{path} has no label; give it one, or delete the row"
        elif _JSON_LIST_OR_OBJECT.fullmatch(label):
            problem = f"{path} needs exactly one label, and has {label[:80]}; keep one"
        group = cells.get("group") or cells.get("second group") or None
        listed.append(Listed(path, label, group, f"line {line}", cells.get("split"), problem))
    kept, reasons = len(listed), (f"{count:,} {reason}" for reason, count in dropped.most_common())
    note = (
        f"The ChestX benchmark uses only images with a single finding, out of seven. Kept {kept:,} of "
        f"{counted(kept + dropped.total(), 'row')}, and dropped {dropped.total():,}: {first_few(reasons, 12)}. To "
        "read every row, use --label-column 'Finding Labels'."
    )
    return listed, [note] if dropped else []


def _lesions_near(file: Path, tree: Tree) -> dict[str, str | None]:
    """ISIC's label file has no lesions, but HAM10000's metadata, if it lies nearby, does."""
    for path in (*tree.other_files(file.parent), *tree.other_files(file.parent.parent)):
        if path.name.lower().startswith("ham10000_metadata"):
            spec = DataSpec(path=str(path))
            return {row.path: row.group for row in _read_rows(open_table(path, spec, tree), spec)[0]}
    return {}

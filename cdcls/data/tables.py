"""Label tables: a user's own, ISIC's one-hot file, HAM10000's metadata and ChestX's findings."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cdcls.data.cells import Rows, readings, suffix_of
from cdcls.data.folders import children
from cdcls.data.locate import Listed, locate
from cdcls.data.spec import DataSpec, Listing
from cdcls.errors import InputError, some, suggest

CHEST_FINDINGS = ("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumothorax")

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
    "group": ["group groupid patient patientid lesion lesionid lot lotid subject subjectid"],
    "split": ["split"],
}
_HEADER_WITHIN = 50  # rows; above it there may be titles


class NoHeader(InputError):
    """The file does not look like a label table at all."""


@dataclass
class Table:
    file: Path
    kind: str
    header: list[str]
    columns: dict[str, int]
    rows: Rows


def open_table(file: Path, spec: DataSpec) -> Table:
    """Find the delimiter or the sheet, and the header. The rows are left unread."""
    ways = readings(file, spec.encoding)
    workbook = suffix_of(file) == ".xlsx"
    if workbook and spec.sheet is not None:
        if spec.sheet not in ways:
            raise NoHeader(f"{file} has no sheet {spec.sheet!r}. {suggest(spec.sheet, ways)}")
        ways = {spec.sheet: ways[spec.sheet]}
    tables = {way: table for way, rows in ways.items() if (table := _find_header(file, rows, spec))}
    if workbook and len(tables) > 1:
        raise InputError(f"{file} has labels on the sheets {some(tables)}. Name one with --sheet or `sheet:`.")
    if tables:
        return next(iter(tables.values()))
    top = [row for rows in ways.values() for _, row in islice(rows(), 5)]
    wanted = [repr(spec.path_column or "path"), repr(spec.label_column or "label")]
    raise NoHeader(
        f"{file} has no header with the columns {' and '.join(wanted)}; it starts with "
        f"{some((repr(cell[:40]) for cell in max(top, key=len, default=[])), 8) or 'nothing'}. Add a header, "
        "or name the columns with --path-column and --label-column (in a study, `path_column:`, `label_column:`)."
    )


def read_table(file: Path, spec: DataSpec) -> Listing:
    table = open_table(file, spec)
    listed, problems = _read_rows(table, spec)
    if table.kind == "one-hot" and "group" not in table.columns and spec.group_column != "none":
        lesions = _lesions_near(file)
        listed = [row._replace(group=lesions.get(Path(row.path).stem)) for row in listed]
    name = "table" if table.kind == "table" else f"{table.kind} table"
    listing = locate(listed, file, spec, f"{name} {file}", search_parent=table.kind != "table")
    listing.problems += problems
    return listing


def find_columns(file: Path, header: list[str], spec: DataSpec) -> dict[str, int]:
    """The position of each role's column. A header needs a path column; without one the result is empty."""
    keys = [_key(name) for name in header]
    named = {"path": spec.path_column, "label": spec.label_column, "group": spec.group_column}
    claimed = {_key(name) for name in named.values() if name}
    columns: dict[str, int] = {}
    for role, tiers in _TIERS.items():
        name = named.get(role)
        if role == "group" and name == "none":
            continue
        wanted = [{_key(name)}] if name else [set(tier.split()) - claimed for tier in tiers]
        found = next(filter(None, ([i for i, key in enumerate(keys) if key in tier] for tier in wanted)), [])
        if len(found) > 1:
            raise InputError(
                f"{file}: the columns {some(repr(header[i]) for i in found)} could each hold the {role}. "
                f"Name one with --{role}-column (in a study, `{role}_column:`), or rename the others."
            )
        if found:
            columns[role] = found[0]
        elif role == "path":
            return {}
        elif role == "group" and name and "label" in columns:
            raise InputError(f"{file} has no column {name!r}. {suggest(name, header)}")
    return columns


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _find_header(file: Path, read: Callable[[], Rows], spec: DataSpec) -> Table | None:
    top = [row for _, row in islice(read(), _HEADER_WITHIN + 1)]
    for position, header in enumerate(top[:_HEADER_WITHIN]):
        columns, keys = find_columns(file, header, spec), set(map(_key, header))
        if "label" in columns:
            chest = {"imageindex", "findinglabels"} <= keys and not spec.label_column
            kind = "ChestX" if chest else "HAM10000" if {"lesionid", "imageid", "dx"} <= keys else "table"
        elif columns and not spec.label_column and _is_one_hot(top[position + 1 :], header, columns):
            kind = "one-hot"
        else:
            continue
        return Table(file, kind, header, columns, islice(read(), position + 1, None))
    return None


def _is_one_hot(rows: list[list[str]], header: list[str], columns: dict[str, int]) -> bool:
    flags = [_flags(row, header, columns) for row in rows[:1]]
    return bool(flags) and len(flags[0]) > 1 and None not in flags[0].values()


def _flags(row: list[str], header: list[str], columns: dict[str, int]) -> dict[str, bool | None]:
    """A one-hot row's cells by class; None where one is neither 0 nor 1."""
    cells = {
        name: cell
        for i, (name, cell) in enumerate(zip(header, row, strict=False))
        if name and i not in columns.values()
    }
    return {name: cell[0] == "1" if re.fullmatch(r"[01]([.,]0*)?", cell) else None for name, cell in cells.items()}


def _read_rows(table: Table, spec: DataSpec) -> tuple[list[Listed], list[str]]:
    if spec.split and "split" not in table.columns:
        raise InputError(f"{table.file} has no column 'split'. Leave out the split {spec.split!r}.")
    listed, problems, width = [], [], len(table.header)
    for line, row in table.rows:
        where = f"{table.file}, line {line}"
        # ChestX's header has commas of its own, which spreadsheets quote or drop.
        if any(row[width:]) and table.kind != "ChestX":
            raise InputError(
                f"{where} has {len(row)} cells under a header of {width}: {some(map(repr, row))}. "
                "Put quotes around a value that contains the delimiter."
            )
        row += [""] * (width - len(row))
        cells = {role: row[position] for role, position in table.columns.items()}
        if row == table.header or (spec.split and cells["split"].casefold() != spec.split.casefold()):
            continue
        if table.kind == "one-hot":
            flags = _flags(row, table.header, table.columns)
            marked = [name for name, flag in flags.items() if flag is not False]
            cells["label"] = marked[0] if len(marked) == 1 and flags[marked[0]] else ""
        if table.kind == "ChestX" and cells["label"] not in CHEST_FINDINGS:
            continue
        if "\n" in cells["path"] + cells["label"]:
            raise InputError(f"{where}: a path or label runs over several lines. Look for an unclosed quote.")
        if not cells["path"]:
            problems.append(f"{where}: the row has no path")
        elif not cells["label"]:
            lack = "needs exactly one class marked 1" if table.kind == "one-hot" else "has no label"
            problems.append(f"{where}: {cells['path']} {lack}")
        else:
            listed.append(Listed(cells["path"], cells["label"], cells.get("group") or None, f"line {line}"))
    return listed, problems


def _lesions_near(file: Path) -> dict[str, str | None]:
    """ISIC's label file has no lesions, but HAM10000's metadata, if it lies nearby, does."""
    for folder in (file.parent, file.parent.parent):
        for path in map(Path, children(folder)[1]):
            if path.name.lower().startswith("ham10000_metadata"):
                spec = DataSpec(path=str(path))
                return {row.path: row.group for row in _read_rows(open_table(path, spec), spec)[0]}
    return {}

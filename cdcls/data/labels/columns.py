"""Which column of a table holds the path, the label, the group and the split: by its name, or by what is in it."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from cdcls.data.spec import DataSpec
from cdcls.data.tree import Tree, is_image, stem_of
from cdcls.errors import InputError, first_few, suggest

# Column names in lower case without punctuation. A name of an earlier tier beats any of a later one.
# A new name would change how a released study reads its table, so other columns are found by their content.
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
        found = next(filter(None, ([i for i, key in enumerate(keys) if key in tier] for tier in wanted)), [])
        if len(found) > 1:
            raise InputError(which_column(file, role, [header[i] for i in found]))
        if found:
            columns[role] = found[0]
        elif role == "path":
            return {}
        elif role == "group" and name and "label" in columns:
            raise InputError(f"{file} has no column {name!r}. {suggest(name, header)}")
    return columns


def which_column(file: Path, role: str, names: list[str]) -> str:
    return (
        f"{file}: the columns {first_few(map(repr, names), 8)} could each hold the {role}. "
        f"Name one with --{role}-column (in a study, `{role}_column:`), or rename the others."
    )


def names_an_image(cell: str, images: Tree) -> bool:
    stem = stem_of(cell.partition("?")[0]).casefold()
    forms = (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem))
    return is_image(cell) or is_image(cell.partition("?")[0]) or not images.stems.isdisjoint(forms)


def image_columns(rows: list[list[str]], images: Tree) -> tuple[list[int], int]:
    """The columns that name another image in most rows, and the first such row.

    File names go before numbers that happen to be an image's name.
    """
    columns = list(zip_longest(*(row if len(row) > 1 else [] for row in rows), fillvalue=""))
    for test in (is_image, lambda cell: names_an_image(cell, images)):
        if found := [i for i, cells in enumerate(columns) if sum(map(test, set(cells))) >= max(len(rows) / 2, 2)]:
            return found, list(map(test, columns[found[0]])).index(True)
    return [], 0


def dividing_columns(rows: Iterable[list[str]], candidates: list[int]) -> list[int]:
    """The columns that sort the rows into classes: two or more, of two rows or more on average."""
    values: dict[int, set[str]] = {column: set() for column in candidates}
    count = 0
    for row in rows:
        count += 1
        for column in candidates:
            values[column].update(filter(None, row[column : column + 1]))
    return [column for column in candidates if 2 <= len(values[column]) <= count / 2]

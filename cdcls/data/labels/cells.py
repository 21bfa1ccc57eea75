"""A label table's cells, and what its columns hold."""

import csv
import gzip
import io
import json
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cdcls.data.named_splits import are_splits
from cdcls.data.spec import DataSpec
from cdcls.data.tree import Tree, is_image, stem_of
from cdcls.errors import InputError, first_few, suggest
from cdcls.storage import decode_text, detect_encoding

# A CSV, TSV, xlsx or JSON file → rows of text, exactly as typed apart from surrounding spaces.

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", *JSON_SUFFIXES}
SPACES = "[spaces]"  # the reading of a list such as `cats/1.jpg 0`; no sheet can have this name
MAX_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000

Rows = Iterator[tuple[int, list[str]]]  # the line's number, and its cells

_NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding with --encoding (in a study, `encoding:`), such as cp932 for Shift-JIS, "
    "gbk or cp1251."
)
_BLANKS = " \t\n\u00a0\u200b\u202f\u3000"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_label_bytes(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or download it again.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Keep only the columns that are needed.")
    return raw


def read_label_text(path: Path, encoding: str | None) -> str:
    raw = read_label_bytes(path)
    return decode_text(raw, path, _NAME_THE_ENCODING, encoding or detect_encoding(raw))


def encoding_notes(path: Path, encoding: str | None, labels: Iterable[str] = ()) -> list[str]:
    """A note, with the labels as they were read, if a file's encoding is a guess."""
    if encoding or suffix_of(path) == ".xlsx":
        return []
    guess = detect_encoding(read_label_bytes(path))
    if guess.lower().startswith("utf"):
        return []
    shown = first_few(map(repr, sorted(set(labels), key=lambda label: (label.isascii(), label))))
    result = f", which gives the labels {shown}" if shown else ""
    return [
        f"{path.name} is not in Unicode, and was read as {guess}{result}. Do its letters look wrong? "
        f"{_NAME_THE_ENCODING}"
    ]


def candidate_parsers(path: Path, encoding: str | None) -> dict[str, Callable[[], Rows]]:
    """The ways in which a file could be read: one per sheet of a workbook, or one per delimiter."""
    if suffix_of(path) == ".xlsx":
        return {sheet.title: partial(_sheet_rows, path, sheet) for sheet in _visible_sheets(path)}
    text = read_label_text(path, encoding)
    if suffix_of(path) in JSON_SUFFIXES:
        rows = _json_rows(path, text)
        return {"records": lambda: ((line, list(row)) for line, row in rows)}
    if text.count("\n") > MAX_ROWS + 100:
        raise _too_long(path)
    delimited = {delimiter: partial(_text_rows, path, text, delimiter) for delimiter in ",;\t|"}
    return {**delimited, SPACES: partial(_spaced_rows, text)}


def _text_rows(path: Path, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(row := [cell.strip(_BLANKS) for cell in cells]):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Look for a quote that is never closed.") from None


def _spaced_rows(text: str) -> Rows:
    """A file name may have spaces up to its extension, and a label may unless it is a row of numbers."""
    for line, content in enumerate(io.StringIO(text), start=1):
        content = content.strip(_BLANKS)
        if extension := re.search(r"\.[a-zA-Z]{3,5}(?=\s)", content):
            cells = [content[: extension.end()], content[extension.end() :].strip()]
        else:
            cells = content.split(maxsplit=1)
        if cells:
            yield line, cells[:1] + cells[1].split() if re.fullmatch(r"[-\d.\s]+", "".join(cells[1:])) else cells


def _json_rows(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """A header and a row per record. A record's number stands in for its line where the file is one list."""
    if suffix_of(path) != ".json":
        lines = enumerate(text.split("\n"), start=1)
        records = {line: _parsed(record, f"{path}, line {line}") for line, record in lines if record.strip()}
    else:
        records = dict(enumerate(_records(_parsed(text, str(path))), start=1))
    if len(records) > MAX_ROWS:
        raise _too_long(path)
    flat = {line: _fields(record) for line, record in records.items()}
    columns = list(dict.fromkeys(keys for fields in flat.values() for keys in fields))[:1000]
    uses = Counter(keys[-1:] for keys in columns)
    header = [".".join(keys[-1:] if uses[keys[-1:]] == 1 else keys) for keys in columns]
    return [(0, header), *((line, [fields.get(keys, "") for keys in columns]) for line, fields in flat.items())]


def _records(content: Any) -> list[Any]:
    """A list of records, bare or under a key; COCO's three lists; or a mapping from names to labels."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    coco = [content.get(key) for key in ("images", "annotations", "categories")]
    if all(isinstance(part, list) and all(isinstance(record, dict) for record in part) for part in coco):
        return _coco_records(*coco)
    lists = [value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if lists:
        return lists[0] if len(lists) == 1 else []
    return [{"file": name, "value": value} for name, value in content.items()]


def _coco_records(images: Any, annotations: Any, categories: Any) -> list[dict[str, Any]]:
    """Each image's own fields, with the categories of its annotations as its label."""
    names = {str(category.get("id")): category.get("name") for category in categories}
    labels = defaultdict(list)
    for annotation in annotations:
        labels[str(annotation.get("image_id"))].append(names.get(str(annotation.get("category_id"))))
    return [image | {"label": labels[str(image.get("id"))] or ""} for image in images]


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({error}). Write or copy it again.") from None


def _fields(record: Any) -> dict[tuple[str, ...], str]:
    """The values by the keys that lead to them. Lists are looked into, and stay lists only if their values differ."""
    values: dict[tuple[str, ...], dict[str, None]] = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), record)]
    for keys, value in pending:
        if isinstance(value, dict):
            pending += [((*keys, key), inner) for key, inner in value.items()]
        elif isinstance(value, list):
            pending += [(keys, inner) for inner in value]
        elif value is not None:
            values.setdefault(keys, {})[value.strip(_BLANKS) if isinstance(value, str) else json.dumps(value)] = None
    return {keys: json.dumps(list(found)) if len(found) > 1 else next(iter(found)) for keys, found in values.items()}


def _visible_sheets(path: Path) -> list[Any]:
    import openpyxl

    try:
        raw = io.BytesIO(read_label_bytes(path))
        unpacked = sum(member.file_size for member in zipfile.ZipFile(raw).infolist())
        book = None if unpacked > MAX_BYTES else openpyxl.load_workbook(raw, read_only=True, data_only=True)
    except Exception as error:  # a damaged workbook raises whatever its zip or XML parser does
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as xlsx or CSV.") from None
    if book is None:
        raise InputError(f"{path} unpacks to more than {MAX_BYTES >> 20} MiB. Save the labels as CSV.")
    return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some writers store wrong ones
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        if line > MAX_ROWS + 100:
            raise _too_long(path)
        if any(row := [_shown(cell) for cell in cells]):
            yield line, row


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it: 7 under the format 000 is 007."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
    return "" if value is None else str(value).strip(_BLANKS)


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_ROWS:,} rows. Use a sample of the dataset.")


# Which column of a table holds the path, the label, the group and the split: by its name, or by what is in it.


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
_MOST_SPLITS = 10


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
            raise InputError(which_column(file, role, [header[i] for i in found]))
        if found:
            columns[role] = found[0]
            if role == "group" and (others := next(by_tier, None)):
                columns["second group"] = others[0]  # such as the lesion, for rows that name no patient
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


def split_columns(rows: Iterable[list[str]], candidates: list[int]) -> list[int]:
    """The columns whose values are the names of splits, whatever the columns are called."""
    values: dict[int, set[str]] = {column: set() for column in candidates}
    for row in rows:
        for column in values:
            values[column].update(filter(None, row[column : column + 1]))
        values = {column: found for column, found in values.items() if len(found) <= _MOST_SPLITS}
        if not values:
            break
    return [column for column, found in values.items() if are_splits(found)]

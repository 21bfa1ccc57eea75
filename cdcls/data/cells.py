"""A CSV, TSV, xlsx or JSON file → rows of text, exactly as typed apart from surrounding spaces."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cdcls.errors import InputError, first_few
from cdcls.storage import decode_text, detect_encoding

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
        records = {line: parse_json(record, f"{path}, line {line}") for line, record in lines if record.strip()}
    else:
        records = dict(enumerate(_records(parse_json(text, str(path))), start=1))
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


def parse_json(text: str, where: str) -> Any:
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

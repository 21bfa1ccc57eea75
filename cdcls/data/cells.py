"""A CSV, TSV or xlsx file → rows of text, exactly as typed apart from surrounding spaces."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cdcls.errors import InputError
from cdcls.storage import decoded

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx"}
MAX_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000

Rows = Iterator[tuple[int, list[str]]]  # the line's number, and its cells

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
    remedy = "Save it as UTF-8, or name its encoding with --encoding (in a study, `encoding`), such as shift_jis."
    return decoded(read_label_bytes(path), path, remedy, encoding)


def readings(path: Path, encoding: str | None) -> dict[str, Callable[[], Rows]]:
    """The ways in which a file could be read: one per sheet of a workbook, or one per delimiter."""
    if suffix_of(path) == ".xlsx":
        return {sheet.title: partial(_sheet_rows, path, sheet) for sheet in _visible_sheets(path)}
    text = read_label_text(path, encoding)
    if text.count("\n") > MAX_ROWS + 100:
        raise _too_long(path)
    return {delimiter: partial(_text_rows, path, text, delimiter) for delimiter in ",;\t|"}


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

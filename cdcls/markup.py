"""Putting users' text into Markdown, CSV and LaTeX so that it stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

Rows = Iterable[Sequence[Any]]


def markdown_text(value: object) -> str:
    """Text that Markdown shows as it is, also inside a table."""
    return re.sub(r"([\\`*_\[\]<>|&~#$!])", r"\\\1", " ".join(str(value).split()))


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    lines = [[*map(markdown_text, header)], ["---"] * len(header), *([*map(markdown_text, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def csv_table(header: Sequence[str], rows: Rows) -> str:
    """A table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return "".join(_csv_line(row) for row in (header, *rows))


def _csv_line(row: Sequence[Any]) -> str:
    text = io.StringIO()
    # The writer quotes only the line breaks that its own terminator holds, so it is given both and they are cut off.
    csv.writer(text, lineterminator="\r\n").writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
    return text.getvalue().removesuffix("\r\n") + "\n"


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(re.match(r"[\t\r]|\s*[=@]|\s*[+-](?![\d.]*$)", cell))


_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, [ and * would be read as its arguments
    "*": "{*}",
    "λ": r"$\lambda$",
    "±": r"$\pm$",
    "−": "$-$",
    "→": r"$\to$",
}


def latex_text(value: object) -> str:
    """Text that LaTeX shows as it is. Other scripts than Latin need XeLaTeX or LuaLaTeX."""
    return " ".join(str(value).split()).translate(str.maketrans(_LATEX))

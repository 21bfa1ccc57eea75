"""Tables and users' text as Markdown, CSV and LaTeX, in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

Rows = Iterable[Sequence[Any]]

_NUMBER = re.compile(r"([-+]?[\d.]+)(?:e([-+]\d+))?")


class Cell(NamedTuple):
    """One number or one text, so that a spreadsheet can take it."""

    text: str
    interval: tuple[str, ...] = ()  # the ends of a number's 95% interval
    bold: bool = False

    def __str__(self) -> str:
        return f"{self.text} ({' to '.join(self.interval)})" if self.interval else self.text


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]]  # a column's title → a cell, or a plain value that is made one
    note: str = ""
    over: dict[str, str] = field(default_factory=dict)  # a column → the start of its title, to be set above it

    def __post_init__(self) -> None:
        self.rows = [{column: as_cell(value) for column, value in row.items()} for row in self.rows]

    @property
    def header(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    @property
    def cells(self) -> list[list[Cell]]:
        return [list(row.values()) for row in self.rows]

    def spans(self) -> list[tuple[str, int]]:
        """The line above the header: each text, and the number of columns that it stands over."""
        over = (self.over.get(column, "") for column in self.header)
        return [(text, len(list(columns))) for text, columns in groupby(over)]

    def under_spans(self) -> list[str]:
        return [column.removeprefix(self.over.get(column, "")).strip() for column in self.header]


def as_cell(value: Any) -> Cell:
    return value if isinstance(value, Cell) else Cell(str(value))


def _alignments(cells: list[list[Cell]], left: str, right: str) -> list[str]:
    """Columns of numbers are set to the right."""
    columns = zip(*cells, strict=True)
    return [right if all(_NUMBER.fullmatch(cell.text) for cell in column if cell.text) else left for column in columns]


def markdown_text(value: object) -> str:
    """Text that Markdown shows as it is, also inside a table."""
    return re.sub(r"([\\`*_\[\]<>|&~#$!])", r"\\\1", " ".join(str(value).split()))


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    cells = [[as_cell(value) for value in row] for row in rows]
    rule = _alignments(cells, "---", "---:") or ["---"] * len(header)
    lines = [map(markdown_text, header), rule, *(map(_markdown_cell, row) for row in cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _markdown_cell(cell: Cell) -> str:
    text = markdown_text(cell.text)
    return str(cell._replace(text=f"**{text}**" if cell.bold and text else text))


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


def as_csv(table: Table) -> str:
    """The intervals get columns of their own, after the others."""
    with_ends = [column for column in table.header if any(row[column].interval for row in table.rows)]
    header = table.header + [f"{column} {end}" for column in with_ends for end in ("low", "high")]
    rows = [
        [cell.text for cell in row.values()] + [end for column in with_ends for end in row[column].interval or ("", "")]
        for row in table.rows
    ]
    return "\ufeff" + csv_table(header, rows)  # with a byte-order mark, Excel reads it as UTF-8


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


def as_latex(table: Table) -> str:
    """A booktabs `tabular`. Where graphicx is loaded, one that is wider than the line shrinks to it."""
    lines = [
        f"% {table.title}. {table.note}",
        r"{\providecommand{\resizebox}[3]{#3}\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(_alignments(table.cells, 'l', 'r'))}}}",
        r"\toprule",
    ]
    if table.over:
        spans, rules, first = [], "", 1
        for text, width in table.spans():
            spans.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex_text(text)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}" if text else ""
            first += width
        lines += [" & ".join(spans) + r" \\", rules]
    lines += [" & ".join(map(_latex_text, table.under_spans())) + r" \\", r"\midrule"]
    lines += [" & ".join(map(_latex_cell, row)) + r" \\" for row in table.cells]
    return "\n".join([*lines, r"\bottomrule", "\\end{tabular}}}%\n"])


def _latex_text(text: str) -> str:
    """Text that LaTeX shows as it is. Other scripts than Latin need XeLaTeX or LuaLaTeX."""
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _latex_cell(cell: Cell) -> str:
    text, number = _latex_text(cell.text), _NUMBER.fullmatch(cell.text)
    if number and number[2]:
        text = rf"${number[1]}\times10^{{{int(number[2])}}}$"
    elif number and text.startswith(("-", "+")):
        text = f"${text}$"
    if cell.bold and text:
        text = rf"\textbf{{\boldmath {text}}}"
    return rf"{text} {{\scriptsize({'--'.join(cell.interval)})}}" if cell.interval else text

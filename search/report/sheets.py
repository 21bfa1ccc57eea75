"""A table as CSV, Markdown and LaTeX, each ready to be used as it is."""

import re
from collections.abc import Callable
from itertools import groupby

from cdcls.markup import csv_table, latex_text, markdown_text
from search.results.tables import Table

_NUMBER = re.compile(r"([-+]?[\d.]+)(?:e([-+]\d+))?")


def as_csv(table: Table) -> str:
    """The intervals get columns of their own, after the others, so that every cell is one number."""
    columns = sorted({column for _, column in table.intervals})
    header = table.header + [f"{table.header[column]} {end}" for column in columns for end in ("low", "high")]
    rows = [
        row + [end for column in columns for end in table.intervals.get((place, column), ("", ""))]
        for place, row in enumerate(table.rows)
    ]
    return "\ufeff" + csv_table(header, rows)  # with a byte-order mark, Excel reads it as UTF-8


def as_markdown(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in _numeric(table)]
    body = _cells(table, lambda cell: markdown_text(with_minus(cell)), "**{}**", " ({} to {})")
    return "".join(f"| {' | '.join(line)} |\n" for line in [[*map(markdown_text, table.header)], rule, *body])


def as_latex(table: Table) -> str:
    """A booktabs `tabular`. Where graphicx is loaded, one that is wider than the line shrinks to it."""
    lines, first = [], 1
    if table.over:
        cells, rules = [], ""
        for text, width in spans(table):
            cells.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(text)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}" if text else ""
            first += width
        lines += [" & ".join(cells) + r" \\", rules]
    lines += [" & ".join(map(latex_text, under_spans(table))) + r" \\", r"\midrule"]
    lines += [
        " & ".join(row) + r" \\"
        for row in _cells(table, _latex_cell, r"\textbf{{\boldmath {}}}", r" {{\scriptsize({}--{})}}")
    ]
    return "\n".join(
        [
            f"% {table.title}. {table.note}",
            r"{\providecommand{\resizebox}[3]{#3}\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in _numeric(table))}}}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            "\\end{tabular}}}%\n",
        ]
    )


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}


def with_minus(cell: str) -> str:
    return cell.replace("-", "−", 1) if cell.startswith("-") and _NUMBER.fullmatch(cell) else cell


def spans(table: Table) -> list[tuple[str, int]]:
    """The line above the header: each text, and the number of columns that it stands over."""
    over = (table.over.get(column, "") for column in range(len(table.header)))
    return [(text, len(list(columns))) for text, columns in groupby(over)]


def under_spans(table: Table) -> list[str]:
    return [title.removeprefix(table.over.get(column, "")).strip() for column, title in enumerate(table.header)]


def _cells(table: Table, text_of: Callable[[str], str], bold: str, interval: str) -> list[list[str]]:
    """The body in one format. `bold` and `interval` are that format's templates."""
    body = [[text_of(cell) for cell in row] for row in table.rows]
    for row, column in table.best:
        if body[row][column]:
            body[row][column] = bold.format(body[row][column])
    for (row, column), ends in table.intervals.items():
        body[row][column] += interval.format(*ends)
    return body


def _numeric(table: Table) -> list[bool]:
    return [all(_NUMBER.fullmatch(cell) for cell in column if cell) for column in zip(*table.rows, strict=True)]


def _latex_cell(cell: str) -> str:
    if not (number := _NUMBER.fullmatch(cell)):
        return latex_text(cell)
    if number[2]:
        return rf"${number[1]}\times10^{{{int(number[2])}}}$"
    return f"${cell}$" if cell.startswith(("-", "+")) else cell

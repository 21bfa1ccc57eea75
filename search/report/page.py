"""The report: one page that needs nothing from outside, and its tables and figures as files for a paper."""

import base64
import io
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import yaml
from matplotlib.figure import Figure

from cdcls.markup import csv_table, latex_table, markdown_table
from cdcls.plotting import figure_style
from cdcls.storage import staged, write_text
from search.record import Record
from search.report.figures import PLOTS
from search.results.answer import answer
from search.results.cautions import cautions
from search.results.labels import duration_text
from search.results.tables import Table, all_tables
from search.schedule import ranking

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)


def write_report(record: Record, *, with_files: bool = False) -> Path:
    """Write report.html, and `with_files` also the folder report/."""
    head, tables, best = record.head, all_tables(record), ranking.best_trial(record)
    with figure_style():
        plots = {draw.__name__: plot for draw in PLOTS if (plot := draw(record))}
        pictures = {name: [_data_address(panel) for panel in plot.panels] for name, plot in plots.items()}
        if with_files:
            _write_files(record.folder / "report", tables, {name: plot.panels for name, plot in plots.items()})
    page = _TEMPLATES.get_template("report.html").render(
        head=head,
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        trials=len(record.trials),
        compute=duration_text(sum(trial.seconds for trial in record.trials)),
        answer=answer(record),
        cautions=cautions(record),
        best=str(best.number if best.of is None else best.of) if best else None,
        tables=tables,
        plots=plots,
        pictures=pictures,
        data=_data_table(record),
        hardware=sorted({name for launch in head.launches for name in launch.hardware}),
        study=yaml.safe_dump(
            head.study.model_dump(mode="json", exclude=_inert_keys(record), exclude_none=True),
            sort_keys=False,
            allow_unicode=True,
        ),
    )
    write_text(path := record.folder / "report.html", page)
    return path


def _data_address(figure: Figure) -> str:
    """As an image, an SVG keeps its ids and styles to itself, and can run nothing."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _write_files(folder: Path, tables: dict[str, Table], figures: dict[str, list[Figure]]) -> None:
    for name, table in tables.items():
        # With a byte-order mark, Excel reads it as UTF-8.
        write_text(folder / f"{name}.csv", "\ufeff" + csv_table(table.header, table.rows))
        write_text(folder / f"{name}.md", markdown_table(table.header, table.rows))
        write_text(folder / f"{name}.tex", latex_table(table.header, table.rows))
    for name, panels in figures.items():
        for number, panel in enumerate(panels, start=1):
            with staged(folder / f"{name}{f'-{number}' * (len(panels) > 1)}.pdf") as draft:
                panel.savefig(draft, format="pdf")


def _data_table(record: Record) -> Table:
    head = record.head
    named = [("source", "training", head.source)] if head.source else []
    named += [(name, head.study.targets[name].role, facts) for name, facts in head.targets.items()]
    rows = [
        [
            name,
            role,
            *(
                str(count or "")
                for count in (
                    len(facts.classes),
                    facts.images,
                    facts.parts.get("select"),
                    facts.parts.get("test"),
                    facts.groups,
                    facts.skipped_images,
                )
            ),
            facts.fingerprint,
        ]
        for name, role, facts in named
    ]
    notes = " ".join(f"{name}: {note}" for name, _, facts in named for note in facts.notes)
    return Table(
        "Data",
        ["dataset", "role", "classes", "images", "select", "test", "groups", "skipped", "fingerprint"],
        rows,
        notes,
    )


def _inert_keys(record: Record) -> set[str]:
    return {"space", "confirm"} if record.head.study.arms else {"arms", "seeds", "published"}

"""The report: one page that needs nothing from outside, and its tables and figures as files for a paper."""

import base64
import io
import time
from collections.abc import Generator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import jinja2
import yaml
from matplotlib.figure import Figure

from cdcls.plotting import figure_style
from cdcls.storage import atomic_write, remove, require_empty_folder, write_text
from search.kinds import kind_of
from search.record import Record
from search.report import sheets
from search.report.figures import all_plots
from search.results.cautions import cautions
from search.results.tables import Table, all_tables, varied_settings
from search.wording.labels import duration_text

HEARTBEAT = 15.0  # seconds from one writing of the page to the next, while a study runs

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)


def page_path(out: Path) -> Path:
    """Where `--out` puts the page. The page and the folder of its name are replaced, so both must be a report's."""
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if not (page.is_file() and " · cdcls</title>".encode() in page.read_bytes()):
        for path in (page, page.with_suffix("")):
            require_empty_folder(path)
    return page


class Pictures(NamedTuple):
    """A plot as it is saved. Drawing is most of a report's cost, so a running study's pages share these."""

    title: str
    note: str
    addresses: list[str]
    pdfs: list[bytes]


def draw(record: Record) -> Generator[tuple[str, Pictures], None, None]:
    with figure_style():
        for name, plot in all_plots(record).items():
            yield name, Pictures(plot.title, plot.note, [*map(_data_address, plot.panels)], [*map(_pdf, plot.panels)])


def write_report(record: Record, path: Path | None = None, plots: dict[str, Pictures] | None = None) -> Path:
    """Write the page, and replace the folder of its name."""
    manifest, path = record.manifest, path or record.folder / "report.html"
    undrawn, plots = plots == {}, dict(draw(record)) if plots is None else plots
    tables = {name: _lasting(table) for name, table in all_tables(record).items()}
    _write_files(path.with_suffix(""), tables, plots)
    if "contrasts" in tables and len(tables["contrasts"].rows) == len(tables["comparisons"].rows):
        del tables["comparisons"]
    page = _TEMPLATES.get_template("report.html").render(
        manifest=manifest,
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        fresh_until=time.time() + 3 * HEARTBEAT,
        command=kind_of(record).command,
        heartbeat=HEARTBEAT,
        trials=len(record.trials),
        compute=duration_text(sum(trial.seconds for trial in record.trials)),
        answer=kind_of(record).answer(),
        cautions=cautions(record),
        tables=tables,
        sheets=sheets,
        plots=plots,
        undrawn=undrawn,
        files=path.stem,
        varied=varied_settings(record),
        data=_data_table(record),
        hardware=sorted({name for launch in manifest.launches for name in launch.hardware}),
        study=yaml.safe_dump(
            manifest.study.model_dump(mode="json", exclude=kind_of(record).unused_keys, exclude_none=True),
            sort_keys=False,
            allow_unicode=True,
        ),
    )
    write_text(path, page)
    return path


def _lasting(table: Table) -> Table:
    """The record as a file may show it: with no trial running, since the file outlives a killed driver."""
    states = {column for column, title in enumerate(table.header) if title.startswith(("state", "seed "))}
    rows = [
        ["unfinished" if cell == "running" and i in states else cell for i, cell in enumerate(row)]
        for row in table.rows
    ]
    return table._replace(rows=rows)


def _data_address(figure: Figure) -> str:
    """The figure as a data URL. In an img element, an SVG keeps its styles to itself and can run nothing."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    figure.set_layout_engine("none")  # the PDF takes the same layout, and finding it is half the work
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _pdf(figure: Figure) -> bytes:
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf")
    return pdf.getvalue()


def _write_files(folder: Path, tables: dict[str, Table], plots: dict[str, Pictures]) -> None:
    with atomic_write(folder) as draft:
        draft.mkdir()
        for name, table in tables.items():
            for suffix, text_of in sheets.FORMATS.items():
                (draft / f"{name}.{suffix}").write_text(text_of(table), encoding="utf-8", errors="backslashreplace")
        for name, plot in plots.items():
            for number, pdf in enumerate(plot.pdfs, start=1):
                (draft / (f"{name}-{number}.pdf" if len(plot.pdfs) > 1 else f"{name}.pdf")).write_bytes(pdf)
        remove(folder)


def _data_table(record: Record) -> Table:
    manifest = record.manifest
    named = [("source", "training", manifest.source)] if manifest.source else []
    named += [(name, manifest.study.targets[name].role, info) for name, info in manifest.targets.items()]
    rows = [
        [
            name,
            role,
            *(
                str(count or "")
                for count in (
                    len(info.classes),
                    info.images,
                    info.parts.get("select"),
                    info.parts.get("test"),
                    info.groups,
                    info.skipped_images,
                )
            ),
            info.fingerprint,
        ]
        for name, role, info in named
    ]
    notes = " ".join(f"{name}: {note}" for name, _, info in named for note in info.notes)
    return Table(
        "Data",
        ["dataset", "role", "classes", "images", "select", "test", "groups", "skipped", "fingerprint"],
        rows,
        notes,
    )

"""The report: one page that needs nothing from outside, and its tables and figures as files for a paper.

A page that is open asks the files in `report/live/` for news, so it follows a study without being reloaded.
"""

import copy
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import yaml
from plotly.offline import get_plotlyjs

from cdcls.storage import atomic_write, remove, require_empty_folder, write_text
from search.kinds import kind_of
from search.record import Record
from search.report import sheets
from search.report.charts import Plot
from search.report.drawing import as_pdf
from search.report.figures import all_plots
from search.report.margins import with_margins
from search.report.trial_cards import trial_cards
from search.results.cautions import cautions
from search.results.summary import summary_of
from search.results.tables import Table, all_tables, datasets, every_trial, varied_settings
from search.wording.labels import duration_text

HEARTBEAT = 15.0  # seconds from one sign of life to the next, while a study runs

_WEB = Path(__file__).parent / "web"
_SCRIPTS = ("charts.js", "tables.js", "trial.js", "page.js")
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True, undefined=jinja2.StrictUndefined)
_as_script = partial(jinja2.utils.htmlsafe_json_dumps, default=vars, separators=(",", ":"))


def page_path(out: Path) -> Path:
    """Where `--out` puts the page. The page and the folder of its name are replaced, so both must be a report's."""
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if not (page.is_file() and " · cdcls</title>".encode() in page.read_bytes()):
        for path in (page, page.with_suffix("")):
            require_empty_folder(path)
    return page


def write_report(record: Record, path: Path | None = None, *, pdfs: bool = True, read_at: float | None = None) -> Path:
    """Write the page, and replace the folder of its name.

    All that it shows is from this record, which was read at `read_at`. Drawing the `pdfs` is most of the cost.
    """
    path, read_at = path or record.folder / "report.html", read_at or time.time()
    record = copy.copy(record)
    record.folder = Path(os.path.abspath(record.folder))  # the page's commands have to work in any directory
    tables, plots = _tables(record), all_plots(record)
    content = _content(record, tables, plots, path.stem, pdfs=pdfs)
    news = _news(record.manifest.id, read_at)
    data = {
        "news": news,
        "running": record.manifest.state == "running",
        "charts": {name: plot.charts for name, plot in plots.items()},
        "trials": trial_cards(record),
    }
    with atomic_write(path.with_suffix("")) as draft:
        (draft / "live").mkdir(parents=True)
        (draft / "live/news.js").write_text(f"onNews({_as_script(news)});")
        (draft / "live/content.js").write_text(f"onContent({_as_script(content)},{_as_script(data)});")
        _write_for_papers(draft, tables, plots if pdfs else {})
        remove(path.with_suffix(""))
    page = _TEMPLATES.get_template("page.html").render(
        name=record.manifest.name,
        content=content,
        style=(_WEB / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((_WEB / name).read_text("utf-8") for name in _SCRIPTS)],
        data=_as_script(data),
        files=path.stem,
        poll_seconds=HEARTBEAT / 3,
    )
    write_text(path, page)
    return path


def write_heartbeat(folder: Path, study_id: str, read_at: float) -> None:
    """Tell an open page that its study is alive. The page keeps the time at which its content was read."""
    write_text(folder / "report/live/news.js", f"onNews({_as_script(_news(study_id, read_at))});")


def _news(study_id: str, read_at: float) -> dict[str, Any]:
    """Nothing can rewrite a file once the driver is killed, so a study counts as alive only for a while."""
    return {"study": study_id, "readAt": read_at, "aliveUntil": time.time() + 3 * HEARTBEAT}


def _tables(record: Record) -> dict[str, Table]:
    """The tables that are also written as files, by the files' name."""
    tables: dict[str, Table] = {}
    for name, table in all_tables(record).items():
        if name in ("accuracy", "arms"):
            tables |= dict(zip([name, f"{name}-episodes"], with_margins(record, table), strict=False))
        else:
            tables[name] = _without_running(table)
    return tables | {"trials": _without_running(every_trial(record))}


def _without_running(table: Table) -> Table:
    """The table with "unfinished" for "running", because a file outlives a killed driver."""
    states = {column for column, title in enumerate(table.header) if title.startswith(("state", "seed "))}
    rows = [
        ["unfinished" if cell == "running" and i in states else cell for i, cell in enumerate(row)]
        for row in table.rows
    ]
    return table._replace(rows=rows)


def _content(record: Record, tables: dict[str, Table], plots: dict[str, Plot], files: str, *, pdfs: bool) -> str:
    """The sections of the page, as HTML."""
    manifest, kind, varied = record.manifest, kind_of(record), varied_settings(record)
    study = manifest.study.model_dump(mode="json", exclude=kind.unused_keys, exclude_none=True)
    budget = manifest.study.search.budget
    return _TEMPLATES.get_template("content.html").render(
        manifest=manifest,
        command=kind.command,
        trials=len(record.trials),
        compute=duration_text(sum(trial.seconds for trial in record.trials)),
        budget=budget and duration_text(budget),
        summary=summary_of(record),
        cautions=cautions(record),
        tables=tables,
        sheets=sheets,
        plots=plots,
        pdf_name=_pdf_name if pdfs else None,
        files=files,
        varied=varied,
        full_names={short: full for short, full, *_ in varied.rows},
        datasets=datasets(record),
        hardware=sorted({name for launch in manifest.launches for name in launch.hardware}),
        study=yaml.safe_dump(study, sort_keys=False, allow_unicode=True),
    )


def _write_for_papers(folder: Path, tables: dict[str, Table], plots: dict[str, Plot]) -> None:
    for name, table in tables.items():
        for suffix, text_of in sheets.FORMATS.items():
            (folder / f"{name}.{suffix}").write_text(text_of(table), encoding="utf-8", errors="backslashreplace")
    for name, plot in plots.items():
        for index, chart in enumerate(plot.charts):
            (folder / _pdf_name(name, plot, index)).write_bytes(as_pdf(chart))


def _pdf_name(name: str, plot: Plot, index: int) -> str:
    return f"{name}-{index + 1}.pdf" if len(plot.charts) > 1 else f"{name}.pdf"

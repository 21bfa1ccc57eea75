"""The report: one page that needs nothing from outside, and its tables and figures as files for a paper.

A page that is open asks the files in `report/live/` for news, so it follows a study without being reloaded.
"""

import copy
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import yaml
from plotly.offline import get_plotlyjs

from cdcls.storage import atomic_write, require_empty_folder, write_text
from search.labels import duration_text
from search.polling import Poller
from search.record import Record
from search.record.lock import lost_lease
from search.report import sheets
from search.report.charts import Plot, as_pdf
from search.report.figures import all_plots
from search.report.trial_cards import trial_cards
from search.results.answer import answer, details
from search.results.cautions import cautions
from search.results.outcome import Outcome, outcome_of
from search.results.sharing import without_paths
from search.results.steps import next_steps
from search.results.tables import Table, all_tables, datasets, every_trial, varied_settings

HEARTBEAT = 15.0  # seconds from one sign of life to the next, while a study runs

_WEB = Path(__file__).parent / "web"
_SCRIPTS = ("charts.js", "tables.js", "trial.js", "page.js")
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True, undefined=jinja2.StrictUndefined)
_as_script = partial(jinja2.utils.htmlsafe_json_dumps, default=vars, separators=(",", ":"))


def page_path(out: Path) -> Path:
    """Where `--out` puts the page. Neither it nor the folder of its name may be anything but a report's."""
    page = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if not (page.is_file() and " · cdcls</title>".encode() in page.read_bytes()):
        for path in (page, page.with_suffix("")):
            require_empty_folder(path)
    return page


def write_report(record: Record, path: Path | None = None, *, pdfs: bool = True, read_at: float | None = None) -> Path:
    """Write the page, and its files into the folder of its name.

    All that it shows is from this record, which was read at `read_at`. Drawing the `pdfs` is most of the cost.
    """
    path, read_at = path or record.folder / "report.html", read_at or time.time()
    record = copy.copy(record)
    record.folder = Path(os.path.abspath(record.folder))  # so that its commands name it by its own name
    outcome = outcome_of(record)
    tables, plots = without_paths(record, (_tables(outcome), all_plots(outcome)))
    content = _content(outcome, tables, plots, path.stem, pdfs=pdfs)
    news = _news(record.manifest.id, read_at)
    data = {
        "news": news,
        "running": record.manifest.state == "running",
        "charts": {name: plot.charts for name, plot in plots.items()},
        "trials": without_paths(record, trial_cards(record)),
    }
    files = _for_papers(tables, plots if pdfs else {})
    files["live/content.js"] = f"onContent({_as_script(content)},{_as_script(data)});".encode()
    files["live/news.js"] = f"onNews({_as_script(news)});".encode()  # last, because it tells a page to read the rest
    _replace_files(path.with_suffix(""), files)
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


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """Write the files, and remove those of the last report that this one lacks. Any other file is the user's."""
    listing = folder / "live/files.txt"
    earlier = set(listing.read_text().split()) if listing.exists() else set()
    for stale in [path for path in folder.glob("*") if path.name in earlier - files.keys()]:
        stale.unlink()
    write_text(listing, "\n".join(files))
    for name, content in files.items():
        with atomic_write(folder / name) as draft:
            draft.write_bytes(content)


def _tables(outcome: Outcome) -> dict[str, Table]:
    """The tables that are also written as files, by the files' name."""
    tables = all_tables(outcome) | {"trials": every_trial(outcome)}
    return {name: _without_running(table) for name, table in tables.items()}


def _without_running(table: Table) -> Table:
    """The table with "unfinished" for "running", because a file outlives a killed driver."""
    states = {column for column, title in enumerate(table.header) if title.startswith(("state", "seed "))}
    rows = [
        ["unfinished" if cell == "running" and i in states else cell for i, cell in enumerate(row)]
        for row in table.rows
    ]
    return table._replace(rows=rows)


def _content(outcome: Outcome, tables: dict[str, Table], plots: dict[str, Plot], files: str, *, pdfs: bool) -> str:
    """The sections of the page, as HTML."""
    record, manifest, varied = outcome.record, outcome.record.manifest, varied_settings(outcome.record)
    study = manifest.study.model_dump(mode="json", exclude=outcome.kind.unused_keys, exclude_none=True)
    budget = manifest.study.search.budget
    texts = {
        "answer": answer(outcome),
        "details": details(outcome),
        "cautions": cautions(record),
        "steps": next_steps(outcome),
        "varied": varied,
    }
    return _TEMPLATES.get_template("content.html").render(
        **without_paths(record, texts),
        manifest=manifest,
        folder=record.folder.name,
        command=outcome.kind.command,
        trials=len(record.trials),
        compute=duration_text(sum(trial.seconds for trial in record.trials)),
        budget=budget and duration_text(budget),
        tables=tables,
        sheets=sheets,
        plots=plots,
        pdf_name=_pdf_name if pdfs else None,
        files=files,
        full_names={short: full for short, full, *_ in varied.rows},
        datasets=datasets(record),
        hardware=sorted({name for launch in manifest.launches for name in launch.hardware}),
        study=yaml.safe_dump(without_paths(record, study), sort_keys=False, allow_unicode=True),
    )


def _for_papers(tables: dict[str, Table], plots: dict[str, Plot]) -> dict[str, bytes]:
    files = {}
    for name, table in tables.items():
        for suffix, text_of in sheets.FORMATS.items():
            files[f"{name}.{suffix}"] = text_of(table).encode(errors="backslashreplace")
    for name, plot in plots.items():
        for index, chart in enumerate(plot.charts):
            files[_pdf_name(name, plot, index)] = as_pdf(chart)
    return files


def _pdf_name(name: str, plot: Plot, index: int) -> str:
    return f"{name}-{index + 1}.pdf" if len(plot.charts) > 1 else f"{name}.pdf"


# Keeping the report fresh while a study runs, from a thread that reads the record on disk.

_REST = 20  # times as long as writing the page took, so that it stays a twentieth of one core


class ReportRefresher:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._changed_at = time.time()
        self._shown = "", 0.0  # the study's id, and when the record that the page shows was read
        self._rested_at = 0.0
        self._poller = Poller("report", HEARTBEAT, self._refresh)

    def trial_changed(self, number: int) -> None:
        self._changed_at = time.time()

    def start(self) -> None:
        self._poller.start()

    def finish(self, record: Record, *, hurried: bool) -> None:
        """Write the final report. If `hurried`, it has no PDFs."""
        self._poller.stop()
        if lost_lease(self.folder):
            return
        if hurried:
            with suppress(OSError):
                write_report(record, pdfs=False)
        else:
            write_report(record)

    def _refresh(self) -> None:
        if lost_lease(self.folder):
            return
        study_id, read_at = self._shown
        if self._changed_at < read_at or time.monotonic() < self._rested_at:
            write_heartbeat(self.folder, study_id, read_at)
            return
        read_at, started = time.time(), time.thread_time()
        record = Record.open(self.folder)
        write_report(record, pdfs=False, read_at=read_at)
        self._shown = record.manifest.id, read_at
        self._rested_at = time.monotonic() + _REST * (time.thread_time() - started)

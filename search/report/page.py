"""The report: one page that needs nothing from outside, and its tables and figures as files for a paper.

A page that is open asks the files in `report/live/` for news, so it follows a study without being reloaded.
"""

import copy
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import yaml
from plotly.offline import get_plotlyjs

from cdcls.data.episodes import accuracy_text
from cdcls.errors import counted, first_few
from cdcls.markup import Table, as_csv, as_latex, markdown_table
from cdcls.storage import atomic_write, require_empty_folder, write_text
from search.labels import CONTROLS, duration_text, params_text
from search.polling import Poller
from search.record import Record, Trial, ranking
from search.record.lock import lost_lease
from search.report.charts import Plot, as_pdf
from search.report.figures import CURVES, all_plots, curve_points
from search.results.answer import answer, details
from search.results.cautions import cautions
from search.results.outcome import Outcome, outcome_of
from search.results.sharing import without_paths
from search.results.status import export_step, next_steps
from search.results.tables import all_tables, datasets, every_trial, varied_settings

HEARTBEAT = 15.0  # seconds from one sign of life to the next, while a study runs
_REST = 20  # times as long as writing the page took, so that it stays a twentieth of one core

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
        "trials": without_paths(record, _trial_cards(outcome)),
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
    for row in (row for table in tables.values() for row in table.rows):
        for column, cell in row.items():
            if cell.text == "running" and column.startswith(("state", "seed ")):
                row[column] = cell._replace(text="unfinished")  # a file outlives a killed driver
    return tables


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
        plots=plots,
        pdf_name=_pdf_name if pdfs else None,
        files=files,
        full_names={row["name"].text: row["setting"].text for row in varied.rows},
        datasets=datasets(record),
        hardware=sorted({name for launch in manifest.launches for name in launch.hardware}),
        study=yaml.safe_dump(without_paths(record, study), sort_keys=False, allow_unicode=True),
    )


def _for_papers(tables: dict[str, Table], plots: dict[str, Plot]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name, table in tables.items():
        texts = {"csv": as_csv(table), "md": markdown_table(table.header, table.cells), "tex": as_latex(table)}
        files |= {f"{name}.{suffix}": text.encode(errors="backslashreplace") for suffix, text in texts.items()}
    for name, plot in plots.items():
        for index, chart in enumerate(plot.charts):
            files[_pdf_name(name, plot, index)] = as_pdf(chart)
    return files


def _pdf_name(name: str, plot: Plot, index: int) -> str:
    return f"{name}-{index + 1}.pdf" if len(plot.charts) > 1 else f"{name}.pdf"


def _trial_cards(outcome: Outcome) -> dict[str, Any]:
    """What the page says of a trial that is pointed at or chosen, and the settings that no card repeats."""
    record, study = outcome.record, outcome.record.manifest.study
    varied = {*study.space, *study.tune, *study.set_by_arms()}
    fixed = {name: value for name, value in study.trial.dotted().items() if name not in varied}
    cards = []
    for trial in record.trials:
        without_effect = study.space.keys() - trial.params.keys()
        differing = {
            name: value
            for name, value in trial.settings.dotted().items()
            if name not in without_effect and (name not in fixed or value != fixed[name])
        }
        differing |= dict.fromkeys(trial.untuned, "tuned, and chosen only after the last epoch")
        curves = {label: curve_points(curve_of(trial), trial.number) for label, curve_of in CURVES.items()}
        title = f"Trial {trial.number}" + ("" if trial.kind == "search" else f": {trial.name}")
        state = "unfinished" if trial.unfinished else trial.state
        score = "" if trial.score is None else f", {trial.score:.2f} at epoch {max(trial.scores)}"
        card = {
            "title": title + (f", seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""),
            "hint": [state + score, params_text(trial.params)],
            "fate": list(_fate(outcome, trial)),
            "settings": _with_all_digits(differing),
            "curves": [[label, points.x, points.y] for label, points in curves.items()],
            "step": export_step(record, trial) if trial.kind != "lost" else None,
        }
        cards.append(card)
    return {"fixed": _with_all_digits(fixed), "cards": cards}


def _with_all_digits(settings: dict[str, Any]) -> list[list[str]]:
    return [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in settings.items()]


def _fate(outcome: Outcome, trial: Trial) -> Iterator[str]:
    """What a trial is, and what became of it."""
    record, progress = outcome.record, f"{len(trial.curve)} of {counted(trial.settings.train.epochs, 'epoch')}"
    if trial.kind == "control":
        yield f"A control: {CONTROLS.get(trial.name, 'its classifier groups the source classes into domains')}."
    elif trial.kind == "confirm":
        yield f"It repeats the settings of trial {trial.of} with a fresh seed."

    if trial.state == "pruned":
        yield (
            f"It was pruned (stopped early) after {progress}. Its score then, {trial.score:.2f}, was not in the best "
            f"{1 / record.manifest.study.search.reduction:.0%} of the trials that had got as far."
        )
    elif trial.state == "failed":
        yield f"It failed after {progress}: {trial.error}"
    elif trial.state == "dropped":
        yield f"It was dropped {trial.error}."
    elif trial.unfinished:
        yield f"It has not finished, and has trained for {progress}."
    elif trial.error:
        yield f"It finished, but its test failed: {trial.error}"
    else:
        yield "It finished." if trial.score is None else f"It finished with {trial.score:.2f} on the selection images."

    if seeds := ranking.seeds_of(record, trial):
        yield f"Trials that repeat it with fresh seeds: {first_few(seed.number for seed in seeds)}."
    if tested := outcome.trial_accuracies.get(trial.number):
        yield f"It has {accuracy_text(tested.accuracy, tested.low, tested.high)} on the test images."
    if outcome.verdict and outcome.best_model and trial is outcome.best_model.trial:
        yield "It is the best model."
    if outcome.overall and outcome.best_settings and trial.name == outcome.best_settings.name:
        yield "Its settings won."
    if trial.proxy:
        yield "It ran under the proxy, so its own score compares only with others that did."


class ReportRefresher:
    """Keeps the report fresh while a study runs, from a thread that reads the record on disk."""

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
            # Tell an open page that its study is alive. The page keeps the time at which its content was read.
            write_text(self.folder / "report/live/news.js", f"onNews({_as_script(_news(study_id, read_at))});")
            return
        read_at, started = time.time(), time.thread_time()
        record = Record.open(self.folder)
        write_report(record, pdfs=False, read_at=read_at)
        self._shown = record.manifest.id, read_at
        self._rested_at = time.monotonic() + _REST * (time.thread_time() - started)

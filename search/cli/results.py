"""The commands that read a study."""

import logging
import os
import socket
import sys
import tempfile
import webbrowser
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from cdcls.cli.console import print_json
from cdcls.cli.options import Json
from cdcls.errors import InputError

log = logging.getLogger(__name__)

Folder = Annotated[Path, Argument(metavar="DIR", help="A study's folder.")]


def status(
    folder: Folder,
    everything: Annotated[bool, Option("--all", help="Do not cut the tables at 20 rows.")] = False,
    as_json: Json = False,
) -> None:
    """Show the leaderboard and the result, also while the study runs."""
    from search.record import Record
    from search.results.status import status_of, status_text

    record = Record.open(folder)
    if as_json:
        print_json(status_of(record))
    else:
        print(status_text(record, most_rows=None if everything else 20))


def ui(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The folders of one or more studies.")],
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 5000. If busy, the next free one.")] = None,
    browser: Annotated[bool, Option(help="Open a browser, when run from a terminal on a desktop.")] = True,
) -> None:
    """Open the trials of one study, or of several together, in MLflow's UI."""
    from search.runner.stopping import Stop
    from search.tracking.server import listening, serve
    from search.tracking.ui import viewing

    with Stop(None).on_signals(at_once=True), viewing(folders, _write_best) as view:
        if view.store.is_server:
            print(view.on_server())
            return
        listener = listening(port)
        port = listener.getsockname()[1]
        print(address := f"http://127.0.0.1:{port}{view.page}", flush=True)
        log.info(
            "Ctrl-C stops it. From another machine, first run: ssh -N -L %d:127.0.0.1:%d %s",
            port,
            port,
            socket.gethostname(),
        )
        on_desktop = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if browser and on_desktop and sys.stdout.isatty():
            webbrowser.open(address)
        serve(view, listener)


def _write_best(*arguments: Any) -> None:
    from search.exporting import write_best  # PyTorch takes seconds to import, and mostly the model is there already

    write_best(*arguments)


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(help="Write into this folder instead, or to this .html file.")] = None,
) -> None:
    """Write DIR/report.html, and in DIR/report/ its tables (CSV, Markdown, LaTeX) and figures (PDF)."""
    from search.record import Record, is_writable
    from search.report.page import page_path, write_report

    record = Record.open(folder)
    if out is None and not is_writable(folder, "report"):
        out = Path(tempfile.mkdtemp(prefix="cdcls-report-"))
        log.warning("%s is read-only, so the report goes to a temporary folder. --out chooses another.", folder)
    print(page := write_report(record, page_path(out) if out else None))
    log.info("Its tables and figures are in %s.", page.with_suffix(""))
    if out is None and record.manifest.state == "running":
        log.info("The running study will replace them, and has no PDFs until it ends. To keep these, give --out.")


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's folder, or an export to convert.")],
    out: Annotated[Path, Option(help="A new folder.")],
    trial: Annotated[int | None, Option(help="Default: the best.")] = None,
    format_name: Annotated[
        Literal["cdcls", "mlflow", "timm", "onnx", "onnx-numeric"],
        Option(
            "--format",
            help="cdcls and mlflow are the same folder. The others load without cdcls, and onnx-numeric in OpenCV too.",
        ),
    ] = "cdcls",
    register: Annotated[str | None, Option(metavar="NAME", help="Also add it to MLflow's model registry.")] = None,
    as_json: Json = False,
) -> None:
    """Write a trial's model as a folder that stands alone."""
    from search.exporting import describe, export_folder, write_best
    from search.record import is_study
    from search.tracking import check_tracking

    if register and (format_name not in ("cdcls", "mlflow") or not is_study(folder)):
        raise InputError("--register takes a study's trial in the default format. Give a study, and no --format.")
    if register:
        check_tracking(folder)
    exported = export_folder(folder, out, trial, format_name)
    origin, version = exported.origin, None
    log.info("Exported %s.", describe(exported))
    if register:
        from search.tracking.ui import caught_up

        with caught_up(folder, write_best) as mirror:
            version = mirror.register(register, out, origin["trial"])
        log.info("Registered as models:/%s/%s in %s", register, version, mirror.store.redacted(mirror.store.registry))
    if as_json:
        print_json({"path": str(out), "trial": origin.get("trial"), "format": format_name, "version": version})
    else:
        print(out)

"""The commands that read a study."""

import logging
import os
import re
import socket
import sys
import webbrowser
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cdcls.cli.console import print_json
from cdcls.cli.options import Json
from cdcls.errors import InputError

log = logging.getLogger(__name__)

Folder = Annotated[Path, Argument(metavar="DIR", help="A study's folder.")]


def status(
    folder: Folder,
    everything: Annotated[bool, Option("--all", help="Show every trial and every comparison.")] = False,
    as_json: Json = False,
) -> None:
    """Show the leaderboard and the result, also while the study runs."""
    from search.record import Record
    from search.results.summary import status_of, status_text

    record = Record.open(folder)
    if as_json:
        print_json(status_of(record))
    else:
        print(status_text(record, most_rows=None if everything else 20))


def ui(
    folder: Folder,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 5000. If busy, the next free one.")] = None,
    browser: Annotated[bool, Option(help="Open a browser, when run from a terminal on a desktop.")] = True,
) -> None:
    """Open the study's trials in MLflow's UI."""
    from search.exporting import write_best
    from search.record import has_driver
    from search.runner.stopping import Stop
    from search.tracking.store import Store
    from search.tracking.ui import caught_up, free_port, runs_page, serving

    if not has_driver(folder):
        with caught_up(folder, write_best):
            pass
    page, store = runs_page(folder), Store(folder)
    if store.is_server:
        return print(re.sub(r"//[^/]*@", "//", store.uri).rstrip("/") + page)
    port = free_port(port)
    with Stop(None).on_signals(at_once=True), serving(store, port) as server:
        print(address := f"http://127.0.0.1:{port}{page}", flush=True)
        log.info(
            "Ctrl-C stops it. From another machine, first run: ssh -N -L %d:127.0.0.1:%d %s",
            port,
            port,
            socket.gethostname(),
        )
        on_desktop = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if browser and on_desktop and sys.stdout.isatty():
            webbrowser.open(address)
        if server.wait():
            raise OSError("MLflow's server has stopped. Run the command again.")


def report(folder: Folder) -> None:
    """Write DIR/report.html, and in DIR/report/ its tables (CSV, Markdown, LaTeX) and figures (PDF)."""
    from search.record import Record
    from search.report.page import write_report

    print(write_report(Record.open(folder), with_files=True))
    log.info("Its tables and figures are in %s.", folder / "report")


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's folder, or an export to convert.")],
    out: Annotated[Path, Option(help="A new folder.")],
    trial: Annotated[int | None, Option(help="Default: the best.")] = None,
    format_name: Annotated[
        Literal["cdcls", "mlflow", "timm", "onnx"],
        Option("--format", help="cdcls and mlflow are the same folder. timm and onnx load without cdcls."),
    ] = "cdcls",
    register: Annotated[str | None, Option(metavar="NAME", help="Also add it to MLflow's model registry.")] = None,
    as_json: Json = False,
) -> None:
    """Write a trial's model as a folder that stands alone."""
    from search.exporting import export_folder, write_best
    from search.record import is_study

    if register and (format_name in ("timm", "onnx") or not is_study(folder)):
        raise InputError("--register takes a study's trial in the default format. Give a study, and no --format.")
    exported = export_folder(folder, out, trial, format_name)
    origin, version = exported.origin, None
    log.info("Exported trial %s (%s, kind %s).", origin.get("trial"), origin.get("name"), origin.get("kind"))
    if register:
        from search.tracking.ui import caught_up

        with caught_up(folder, write_best) as mirror:
            version = mirror.register(register, out, origin["trial"])
        log.info("Registered as models:/%s/%s in %s", register, version, mirror.store.redacted(mirror.store.uri))
    if as_json:
        print_json({"path": str(out), "trial": origin.get("trial"), "format": format_name, "version": version})
    else:
        print(out)

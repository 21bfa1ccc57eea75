"""Results go to standard output, progress and errors to standard error, and the exit status tells which."""

import atexit
import gc
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from cdcls import __version__
from cdcls.errors import InputError, is_full_disk

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def new_app(description: str) -> typer.Typer:
    app = typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    def show_version(asked: bool) -> None:
        if asked:
            print(__version__)
            raise typer.Exit

    @app.callback()
    def options(
        version: Annotated[bool, typer.Option("--version", callback=show_version, help="Print the version.")] = False,
    ) -> None: ...

    return app


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr, flush=True)  # a live display swaps stderr


def run(app: typer.Typer) -> None:
    for package in ("cdcls", "search"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Notices()], False
        logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # PyTorch's modules hold a million objects. Looking among them for garbage costs every command over two seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="cdcls")
    except InputError as error:
        fail(str(error), BAD_INPUT)
    except FloatingPointError as error:
        fail(f"{error}.", FAILED)
    except OSError as error:
        if is_full_disk(error):
            fail(f"The disk is full ({error}). Nothing finished is lost: free some space and run this again.", FAILED)
        wrong_path = isinstance(error, PermissionError | NotADirectoryError | FileExistsError | IsADirectoryError)
        fail(f"{error}. Choose another path." if wrong_path else str(error), BAD_INPUT if wrong_path else FAILED)


def fail(message: str, status: int) -> None:
    print(printable(f"Error: {message}"), file=sys.stderr)
    sys.exit(status)


def printable(text: str) -> str:
    """The text without control characters, so that a file's name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def text_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns that are never cut. A column whose cells all start like numbers is set to the right."""
    lines = [[printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(header):
        numeric = all(re.match(r"[-+]?\d|$", line[column]) for line in lines)
        table.add_column(printable(title), justify="right" if numeric else "left")
    for line in lines:
        table.add_row(*line)
    text = io.StringIO()
    Console(file=text, width=100_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

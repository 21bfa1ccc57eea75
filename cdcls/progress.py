"""Progress of a long step, on standard error: a bar on a terminal, and now and then a line elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work that has been done, out of `total`."""
    console = Console(stderr=True)
    shown = console.is_terminal and log.isEnabledFor(logging.INFO)
    with Progress(console=console, transient=True, disable=not shown, redirect_stdout=False) as bar:
        task, done, last_line = bar.add_task(doing, total=total), 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last_line
            done += amount
            if shown:
                bar.advance(task, amount)
            elif time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info("%s: %d%%", doing, 100 * done / total)
                last_line = time.monotonic()

        yield advance

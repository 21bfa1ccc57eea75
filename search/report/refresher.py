"""Keeping the report fresh while a study runs, from a thread that reads the record on disk."""

import logging
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from search.record import Record
from search.record.lock import lost_lease
from search.report import page

log = logging.getLogger(__name__)

_REST = 20  # times as long as drawing took, so that it stays a twentieth of one core


class Refresher:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._plots: dict[str, page.Pictures] = {}
        self._changed, self._ending = True, threading.Event()
        self._thread = threading.Thread(target=self._follow, name="report", daemon=True)

    def trial_changed(self, number: int) -> None:
        self._changed = True

    def start(self) -> None:
        self._thread.start()

    def finish(self, record: Record, *, hurried: bool) -> None:
        """In a hurry, the text and the tables are brought up to date, beside the figures last drawn."""
        self._ending.set()
        if self._thread.is_alive():
            self._thread.join()  # Matplotlib's style is global, and a process that ends while a thread draws can abort
        if hurried:
            with suppress(OSError):
                self._write(record, self._plots)
        else:
            self._write(record, None)

    def _follow(self) -> None:
        rested = time.monotonic() + 3 * page.HEARTBEAT  # a short launch draws only at its end
        while not self._ending.wait(page.HEARTBEAT):
            try:
                if self._changed and time.monotonic() > rested:
                    self._changed, started = False, time.thread_time()
                    self._redraw()
                    rested = time.monotonic() + _REST * (time.thread_time() - started)
                self._write(Record.open(self.folder), self._plots)
            except Exception as error:  # whatever it is, the study goes on
                log.debug("The report could not be refreshed: %r", error)

    def _write(self, record: Record, plots: dict[str, page.Pictures] | None) -> None:
        if not lost_lease(self.folder):
            page.write_report(record, plots=plots)

    def _redraw(self) -> None:
        plots = {}
        with closing(page.draw(Record.open(self.folder))) as drawing:
            for name, pictures in drawing:
                if self._ending.is_set():
                    return
                plots[name] = pictures
        self._plots = plots

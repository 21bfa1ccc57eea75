"""Keeping the report fresh while a study runs, from a thread that reads the record on disk."""

import time
from contextlib import closing, suppress
from pathlib import Path

from search.polling import Poller
from search.record import Record
from search.record.lock import lost_lease
from search.report import page

_REST = 20  # times as long as drawing took, so that it stays a twentieth of one core


class ReportRefresher:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._plots: dict[str, page.Pictures] = {}
        self._changed = True
        self._next_drawing = time.monotonic() + 3 * page.HEARTBEAT  # a short launch draws only at its end
        self._poller = Poller("report", page.HEARTBEAT, self._refresh)

    def trial_changed(self, number: int) -> None:
        self._changed = True

    def start(self) -> None:
        self._poller.start()

    def finish(self, record: Record, *, hurried: bool) -> None:
        """Write the final report. If `hurried`, it keeps the figures that were last drawn."""
        self._poller.stop()  # Matplotlib's style is global, and a process that ends while a thread draws can abort
        if hurried:
            with suppress(OSError):
                self._write(record, self._plots)
        else:
            self._write(record, None)

    def _refresh(self) -> None:
        if self._changed and time.monotonic() > self._next_drawing:
            self._changed, started = False, time.thread_time()
            self._redraw()
            self._next_drawing = time.monotonic() + _REST * (time.thread_time() - started)
        self._write(Record.open(self.folder), self._plots)

    def _write(self, record: Record, plots: dict[str, page.Pictures] | None) -> None:
        if not lost_lease(self.folder):
            page.write_report(record, plots=plots)

    def _redraw(self) -> None:
        plots = {}
        with closing(page.draw(Record.open(self.folder))) as drawing:
            for name, pictures in drawing:
                if self._poller.stopping.is_set():
                    return
                plots[name] = pictures
        self._plots = plots

"""Keeping the report fresh while a study runs, from a thread that reads the record on disk."""

import time
from contextlib import suppress
from pathlib import Path

from search.polling import Poller
from search.record import Record
from search.record.lock import lost_lease
from search.report import page

_REST = 20  # times as long as writing the page took, so that it stays a twentieth of one core


class ReportRefresher:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._changed_at = time.time()
        self._shown = "", 0.0  # the study's id, and when the record that the page shows was read
        self._rested_at = 0.0
        self._poller = Poller("report", page.HEARTBEAT, self._refresh)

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
                page.write_report(record, pdfs=False)
        else:
            page.write_report(record)

    def _refresh(self) -> None:
        if lost_lease(self.folder):
            return
        study_id, read_at = self._shown
        if self._changed_at < read_at or time.monotonic() < self._rested_at:
            page.write_heartbeat(self.folder, study_id, read_at)
            return
        read_at, started = time.time(), time.thread_time()
        record = Record.open(self.folder)
        page.write_report(record, pdfs=False, read_at=read_at)
        self._shown = record.manifest.id, read_at
        self._rested_at = time.monotonic() + _REST * (time.thread_time() - started)

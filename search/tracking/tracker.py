"""A thread that keeps MLflow up with the record, so that no trial ever waits for it."""

import logging
import threading
import time
from pathlib import Path

from cdcls.errors import InputError
from search.polling import Poller
from search.record import Record
from search.record.folder import read_trial
from search.record.lock import lost_lease, mlflow_lock
from search.tracking.mirror import Mirror
from search.tracking.models import WriteBest
from search.tracking.store import Store

log = logging.getLogger(__name__)

_ROUND, _RETRY, _DESCRIBE, _AWAIT_REMEDY = 1.0, 5.0, 20.0, 60.0  # seconds
_PATIENCE, _HURRIED_PATIENCE = 60.0, 8.0  # with a server, once the study has ended
_UPLOAD_PATIENCE = 600.0
_BEHIND = "MLflow is behind: {}. The same command, or `cdcls ui`, brings it up to date."


class Tracker:
    def __init__(self, folder: Path, write_best: WriteBest) -> None:
        self.folder, self.store, self.write_best = folder, Store(folder), write_best
        self._behind: set[int] = set()
        self._lock = threading.Lock()
        self._poller = Poller("mlflow", _ROUND, self._update, last_poll=lambda: self._update(last=True))
        self._mirror: Mirror | None = None
        self._next_description = time.monotonic() + _DESCRIBE
        self._with_artifacts = self._uploading = self._caught_up = self._warned = False
        self._problem = _BEHIND.format("it is slow to answer")

    def trial_changed(self, number: int) -> None:
        with self._lock:
            self._behind.add(number)

    def start(self) -> None:
        self._poller.start()

    def finish(self, *, hurried: bool) -> None:
        if not self._poller.is_alive():
            return
        self._with_artifacts = not hurried
        if hurried:
            self._poller.stop(_HURRIED_PATIENCE)
        else:
            self._poller.stop(_PATIENCE if self.store.external else None)
        if self._uploading:
            self._poller.join(_UPLOAD_PATIENCE)
        if not self._caught_up and not lost_lease(self.folder):
            log.warning("%s", self._problem)

    def _update(self, *, last: bool = False) -> None:
        """Send what has changed. It is read from disk, so that no object is shared with the driver's thread."""
        if lost_lease(self.folder):
            return
        try:
            self._mirror = mirror = self._mirror or self._connect()
            self._send_trials(mirror)
            if last or time.monotonic() > self._next_description:
                mirror.write_study(record := Record.open(self.folder))
                self._next_description = time.monotonic() + _DESCRIBE
            if last and self._with_artifacts:
                self._uploading = True
                mirror.write_artifacts(record, self.write_best)
            self._caught_up, self._poller.interval = last, _ROUND
        except InputError as error:
            self._mirror, self._poller.interval = None, _AWAIT_REMEDY
            self._problem = f"MLflow does not get all of this study. {error}"
            self._warn_once(self._problem, last=last)
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            self._mirror, self._poller.interval = None, _RETRY
            reason = self.store.describe(error)
            self._problem = _BEHIND.format(reason)
            self._warn_once(f"MLflow cannot be written to, and will catch up later: {reason}", last=last)

    def _warn_once(self, text: str, *, last: bool) -> None:
        if not self._warned and not last:  # after the last round, `finish` says it
            log.warning("%s", text)
        self._warned = True

    def _connect(self) -> Mirror:
        """Connect to MLflow, and queue every trial: its run, its parent or the whole database may be gone."""
        with mlflow_lock(self.folder):  # a `cdcls ui` that started before this driver may still be writing
            record = Record.open(self.folder)
            with self._lock:
                self._behind.update(trial.number for trial in record.trials)
            return Mirror(self.store, record)

    def _send_trials(self, mirror: Mirror) -> None:
        with self._lock:
            numbers, self._behind = sorted(self._behind, reverse=True), set()
        try:
            while numbers:
                mirror.write_trial(read_trial(self.folder, numbers[-1]))
                numbers.pop()
        finally:
            with self._lock:
                self._behind.update(numbers)

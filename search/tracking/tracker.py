"""A thread that keeps MLflow up with the record, so that no trial ever waits for it."""

import logging
import threading
import time
from pathlib import Path

from search.record import Record
from search.record.folder import read_trial
from search.record.lock import lost_lease, mlflow_lock
from search.tracking.mirror import Mirror, WriteBest
from search.tracking.store import Store

log = logging.getLogger(__name__)

_ROUND, _RETRY, _DESCRIBE = 1.0, 5.0, 20.0  # seconds
_PATIENCE, _HURRIED_PATIENCE = 60.0, 8.0  # with a server, once the study has ended
_UPLOAD_PATIENCE = 600.0


class Tracker:
    def __init__(self, folder: Path, write_best: WriteBest) -> None:
        self.folder, self.store, self.write_best = folder, Store(folder), write_best
        self._behind: set[int] = set()
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="mlflow", daemon=True)
        self._with_artifacts = self._uploading = self._caught_up = False
        self._problem = "it is slow to answer"

    def trial_changed(self, number: int) -> None:
        with self._lock:
            self._behind.add(number)

    def start(self) -> None:
        self._thread.start()

    def finish(self, *, hurried: bool) -> None:
        self._with_artifacts = not hurried
        self._ending.set()
        if not self._thread.is_alive():
            return
        self._thread.join(_HURRIED_PATIENCE if hurried else _PATIENCE if self.store.external else None)
        if self._uploading:
            self._thread.join(_UPLOAD_PATIENCE)
        if not self._caught_up and not lost_lease(self.folder):
            log.warning("MLflow is behind: %s. The same command, or `cdcls ui`, brings it up to date.", self._problem)

    def _follow(self) -> None:
        """Reads the record from disk, where each file is always whole, and shares no object with the driver."""
        mirror, warned, described = None, False, time.monotonic()
        while not lost_lease(self.folder):
            last = self._ending.is_set()
            try:
                mirror = mirror or self._connect()
                self._send_trials(mirror)
                if last or time.monotonic() > described + _DESCRIBE:
                    mirror.write_study(record := Record.open(self.folder))
                    described = time.monotonic()
                if last and self._with_artifacts:
                    self._uploading = True
                    mirror.write_artifacts(record, self.write_best)
                self._caught_up = last
            except Exception as error:  # whatever it is, the study goes on
                mirror, self._problem = None, self.store.redacted(error).partition("\n")[0][:300]
                if not warned and not last:
                    log.warning("MLflow cannot be written to, and will catch up later: %s", self._problem)
                warned = True
            if last:
                return
            self._ending.wait(_ROUND if mirror else _RETRY)

    def _connect(self) -> Mirror:
        """Every trial is looked at again: its run, its parent or the whole database may be gone."""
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

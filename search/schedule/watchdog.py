"""Ending the jobs that hang, take too long, or are given up."""

import logging
import math
import re
import time
from pathlib import Path

from cdcls.bucket import bucket_of
from cdcls.errors import InputError
from search.labels import folder_text
from search.record import Record, Trial
from search.record.copies import discard, publish
from search.record.lock import driver_lock, has_driver

log = logging.getLogger(__name__)


# Timing the running jobs, to end those that exceed `search.trial_time` and to warn of those that hang.

_LEAST_SILENCE = 60  # seconds before a warning
_FIRST_SILENCE = 3600  # the same, while nothing tells how long an epoch takes
_TIMES_THE_USUAL = 10
_LISTING_SECONDS = 10  # between two looks into a bucket, which cost time and money


class Watchdog:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._heard: dict[int, float] = {}  # when each job's worker started, or last reported
        self._warned: set[int] = set()
        self._listed = -math.inf
        self._longest = max((trial.seconds / len(trial.curve) for trial in record.trials if trial.curve), default=0.0)

    def start(self, number: int) -> None:
        """Start a job's clock. The wait for a worker does not count."""
        self._heard[number] = time.monotonic()
        self._warned.discard(number)

    def heard(self, number: int, seconds: float) -> None:
        self._longest = max(self._longest, seconds)
        self.start(number)

    def forget(self, number: int) -> None:
        self._heard.pop(number, None)

    def silence(self, number: int) -> float:
        """The seconds since the trial's worker started or last reported; 0 if it has none."""
        return time.monotonic() - self._heard[number] if number in self._heard else 0

    def take_requests(self) -> list[int]:
        """The trials that `cdcls drop` has asked to be given up."""
        folder, bucket = self.record.folder, bucket_of(self.record.folder)
        if bucket and time.monotonic() < self._listed + _LISTING_SECONDS:
            return []
        self._listed, numbers = time.monotonic(), []
        for path in bucket.list(folder, recursive=False) if bucket else folder.glob("drop-*"):
            if asked := re.fullmatch(r"drop-(\d+)", path.name):
                numbers.append(int(asked[1]))
                discard(path)
        return numbers

    def is_overdue(self, trial: Trial) -> bool:
        """Whether the trial has run past `search.trial_time`. Also warns, once, of a silence that looks like a hang."""
        if trial.number not in self._heard:
            return False
        silence = self.silence(trial.number)
        patience = max(_LEAST_SILENCE, _TIMES_THE_USUAL * self._longest) if self._longest else _FIRST_SILENCE
        if silence > patience and trial.number not in self._warned:
            self._warned.add(trial.number)
            drop = f"run `cdcls drop {folder_text(self.record)} --trial {trial.number}`, or "
            log.warning(
                "Trial %d has been silent for %.0f min, far more than an epoch. If it hangs, %sset search.trial_time.",
                trial.number,
                silence / 60,
                drop if trial.unfinished else "",
            )
        limit = self.record.manifest.study.search.trial_time
        return limit is not None and silence + (trial.seconds if trial.unfinished else 0) > limit


# Giving up a trial. While a driver runs it alone writes the record, so it is asked by a file.

BY_HAND = "by `cdcls drop`"


def drop_trial(folder: Path, number: int) -> bool:
    """Drop a trial and return True, or ask the running driver to do it and return False."""
    _unfinished(record := Record.open(folder), number)
    if has_driver(folder):
        (request := record.folder / f"drop-{number}").touch()
        publish(request)
        return False
    with driver_lock(folder):
        record = Record.open(folder, driving=True)
        record.end_trial(_unfinished(record, number), "dropped", BY_HAND, "dropped by hand")
    return True


def _unfinished(record: Record, number: int) -> Trial:
    trial = record.trial(number)
    if not trial.unfinished:
        raise InputError(f"Trial {number} of {record.address} is {trial.state}. Name one that has not ended.")
    return trial

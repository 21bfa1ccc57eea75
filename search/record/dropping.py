"""Giving up a trial. While a driver runs it alone writes the record, so it is asked by a file."""

from pathlib import Path

from cdcls.errors import InputError
from search.record.entries import Trial
from search.record.folder import Record
from search.record.lock import driver_lock, has_driver

BY_HAND = "by `cdcls drop`"


def drop_trial(folder: Path, number: int) -> bool:
    """Drop a trial and return True, or ask the running driver to do it and return False."""
    _unfinished(Record.open(folder), number)
    if has_driver(folder):
        (folder / f"drop-{number}").touch()
        return False
    with driver_lock(folder):
        record = Record.open(folder, driving=True)
        record.end_trial(_unfinished(record, number), "dropped", BY_HAND, "dropped by hand")
    return True


def take_requests(folder: Path) -> list[int]:
    numbers = []
    for path in folder.glob("drop-*"):
        if (number := path.name.removeprefix("drop-")).isdecimal():
            numbers.append(int(number))
            path.unlink()
    return numbers


def _unfinished(record: Record, number: int) -> Trial:
    trial = record.trial(number)
    if not trial.unfinished:
        raise InputError(f"Trial {number} of {record.folder} is {trial.state}. Name one that has not ended.")
    return trial

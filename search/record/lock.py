"""One driver per study. The kernel holds the lock, so it ends with its process, however that ends."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cdcls.errors import InputError

log = logging.getLogger(__name__)

LOCK_NAME = "driver.lock"


@contextmanager
def driver_lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_NAME).open("a+") as file:
        deadline = time.monotonic() + 2  # `has_driver` holds the lock for an instant
        while (taken := _try_lock(file.fileno(), fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                file.seek(0)
                raise InputError(f"{folder} is in use by {file.read() or 'another driver'}. Wait for it, or stop it.")
            time.sleep(0.05)
        if taken is None:
            log.warning("The file system of %s has no locks. Take care to run one driver at a time.", folder)
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        yield


def has_driver(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open() as file:
            return _try_lock(file.fileno(), fcntl.LOCK_SH) is False
    except (FileNotFoundError, NotADirectoryError):
        return False


def _try_lock(descriptor: int, mode: int) -> bool | None:
    """None where the file system has no locks, as Lustre without its flock option."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True

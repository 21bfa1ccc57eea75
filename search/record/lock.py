"""One driver per study.

On the driver's own machine the kernel's lock decides, and it ends with its process, however that ends. GPFS and some
Lustre mounts do not show that lock to other machines. For those the driver holds a lease too: a file that names it,
and that it keeps touching.
"""

import errno
import fcntl
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cdcls.errors import InputError
from search.polling import Poller

log = logging.getLogger(__name__)

LOCK_NAME, LEASE_NAME = "driver.lock", "driver.lease"
RENEWAL_SECONDS, LEASE_SECONDS = 2.0, 60.0


class StudyInUseError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"{folder} is in use by {_read_lease(folder) or 'another cdcls command'}. Wait for it, or stop it."
        )


class _Lease(NamedTuple):
    token: str
    host: str
    process: str
    renewed: float

    def __str__(self) -> str:
        return f"process {self.process} on {self.host}"

    def seconds_left(self, *, has_locks: bool) -> float:
        """How long the lease still holds. For a driver on this machine it is over, since the kernel's lock is free."""
        if has_locks and self.host == socket.gethostname():
            return 0
        return self.renewed + LEASE_SECONDS - time.time()


_held: dict[Path, str] = {}  # the folders that this process drives → its lease's token


@contextmanager
def driver_lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_NAME).open("a") as file:
        deadline = time.monotonic() + 2  # `has_driver` holds the lock for an instant
        while (taken := _try_lock(file.fileno(), fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                raise StudyInUseError(folder)
            time.sleep(0.05)
        with _leased(folder, has_locks=taken is not None):
            yield


@contextmanager
def mlflow_lock(folder: Path) -> Iterator[None]:
    """Wait for the sole right to write the study to MLflow. Two writers would each create its runs."""
    with (folder / "mlflow.lock").open("a") as file:
        while _try_lock(file.fileno(), fcntl.LOCK_EX) is False:
            time.sleep(0.1)
        yield


def has_driver(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open() as file:
            taken = _try_lock(file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False
    if taken is False:
        return True
    lease = _read_lease(folder)
    return lease is not None and lease.seconds_left(has_locks=taken is not None) > 0


def lost_lease(folder: Path) -> bool:
    """Whether another driver may have taken over, after this one was suspended or cut off for too long."""
    token = _held.get(folder)
    return token is not None and not _holds(folder, token)


def confirm_lease(folder: Path) -> None:
    """Raise unless this driver still holds the lease. It is called before each write to the record."""
    if lost_lease(folder):
        raise OSError(
            f"{folder} was moved, or another cdcls command took it over, so this command stops. See with `cdcls "
            "status` whether the study is still running."
        )


@contextmanager
def _leased(folder: Path, *, has_locks: bool) -> Iterator[None]:
    path, token = folder / LEASE_NAME, uuid.uuid4().hex
    while not _create(path, f"{token} {socket.gethostname()} {os.getpid()}\n"):
        _wait_until_lapsed(folder, has_locks=has_locks)
        path.unlink(missing_ok=True)
    _held[folder] = token
    renewal = Poller("lease", RENEWAL_SECONDS, lambda: os.utime(path))
    renewal.start()
    try:
        yield
    finally:
        renewal.stopping.set()
        del _held[folder]
        if _holds(folder, token):
            path.unlink()


def _wait_until_lapsed(folder: Path, *, has_locks: bool) -> None:
    """Wait for another driver's lease to run out. Raises if that driver renews it."""
    first = _read_lease(folder)
    if first is None or (seconds := min(first.seconds_left(has_locks=has_locks), LEASE_SECONDS)) <= 0:
        return
    log.info("%s was just in use by %s. Waiting up to %.0f s to see whether that has ended.", folder, first, seconds)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 4)
        if (latest := _read_lease(folder)) is None:
            return
        if latest != first:
            raise StudyInUseError(folder)


def _create(path: Path, text: str) -> bool:
    """Create the file, or return False if it exists. On a shared file system only one machine can succeed."""
    try:
        with path.open("x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _read_lease(folder: Path) -> _Lease | None:
    try:
        with (folder / LEASE_NAME).open() as file:  # opening it is what makes NFS ask its server
            token, host, process = file.read().split()
            return _Lease(token, host, process, renewed=os.fstat(file.fileno()).st_mtime)
    except (FileNotFoundError, ValueError):
        return None


def _holds(folder: Path, token: str) -> bool:
    lease = _read_lease(folder)
    return lease is not None and lease.token == token


def _try_lock(descriptor: int, mode: int) -> bool | None:
    """Whether the lock was taken; None on a file system without locks, such as Lustre without flock."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True

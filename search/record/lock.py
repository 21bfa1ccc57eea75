"""One driver per study.

On the driver's own machine the kernel's lock decides, and it ends with its process, however that ends. GPFS and some
Lustre mounts do not show that lock to other machines. For those the driver holds a lease too: a file that names it,
and that it keeps touching. In a bucket the lease is an object, and the kernel's lock guards the study's copy.

The lease is not filelock's, which needs a file system and has to be watched for its whole term to be found dead.
"""

import errno
import fcntl
import logging
import math
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cdcls.bucket import address_of, bucket_of
from cdcls.errors import InputError
from search.polling import Poller
from search.record.copies import discard, publish, study_copy, update_copy

log = logging.getLogger(__name__)

LOCK_NAME, LEASE_NAME = "driver.lock", "driver.lease"
RENEWAL_SECONDS, LEASE_SECONDS = 2.0, 60.0


class StudyInUseError(InputError):
    def __init__(self, folder: Path) -> None:
        holder = _read_lease(folder) or "another cdcls command"
        super().__init__(f"{address_of(folder)} is in use by {holder}. Wait for it, or stop it.")


class _Lease(NamedTuple):
    token: str
    host: str
    process: str
    renewed: float

    def __str__(self) -> str:
        return f"process {self.process} on {self.host}"

    def seconds_left(self, folder: Path, *, has_locks: bool) -> float:
        """How long the lease still holds. For a driver on this machine it is over, since the kernel's lock is free."""
        # One host may have several copies of a bucket's study, each with a lock of its own.
        same_lock = not bucket_of(folder) or self[:3] == (_parse_lease(folder / LEASE_NAME) or ())[:3]
        if has_locks and same_lock and self.host == socket.gethostname():
            return 0
        return self.renewed + LEASE_SECONDS - time.time()


_held: dict[Path, str] = {}  # the folders that this process drives → its lease's token
_confirmed: dict[Path, float] = {}  # when a bucket was last asked, and named that token


@contextmanager
def driver_lock(folder: Path) -> Iterator[None]:
    (folder := study_copy(folder)).mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_NAME).open("a") as file:
        deadline = time.monotonic() + 2  # `has_driver` holds the lock for an instant
        while (taken := _try_lock(file.fileno(), fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                raise StudyInUseError(folder)
            time.sleep(0.05)
        with _leased(folder, has_locks=taken is not None):
            up_to_date(folder, driving=True)
            yield


def mlflow_lock(folder: Path) -> FileLock:
    """The sole right to write the study to MLflow. Two writers would each create its runs."""
    return FileLock(folder / "mlflow.lock")


def up_to_date(folder: Path, *, driving: bool = False) -> Path:
    """The study's folder, or a bucket's copy as it is now. A copy that a driver works on is ahead of the bucket."""
    if bucket_of(folder := study_copy(folder)):
        with FileLock(folder / "copy.lock"):
            if driving or _probe_lock(folder) is not False:
                update_copy(folder)
    return folder


def has_driver(folder: Path) -> bool:
    if (free := _probe_lock(folder := study_copy(folder))) is False:
        return True
    lease = _read_lease(folder)
    return lease is not None and lease.seconds_left(folder, has_locks=free is not None) > 0


def lost_lease(folder: Path) -> bool:
    """Whether another driver may have taken over, after this one was suspended or cut off for too long."""
    if folder not in _held or time.monotonic() < _confirmed.get(folder, -math.inf) + RENEWAL_SECONDS:
        return False
    return not _holds(folder, _held[folder])


def confirm_lease(folder: Path) -> None:
    """Raise unless this driver still holds the lease. It is called before each write to the record."""
    if lost_lease(folder):
        raise OSError(
            f"{address_of(folder)} was moved, or another cdcls command took it over, so this command stops. See with "
            "`cdcls status` whether the study is still running."
        )


@contextmanager
def _leased(folder: Path, *, has_locks: bool) -> Iterator[None]:
    path, token = folder / LEASE_NAME, uuid.uuid4().hex
    text = f"{token} {socket.gethostname()} {os.getpid()}\n"
    if bucket_of(folder):
        # pyarrow has no conditional put. So the last writer wins, and waits for as long as a rival trusts its own.
        _wait_until_lapsed(folder, has_locks=has_locks)
        path.write_text(text)
        publish(path)
        time.sleep(RENEWAL_SECONDS)
        if not _holds(folder, token):
            raise StudyInUseError(folder)
    else:
        while not _create(path, text):
            _wait_until_lapsed(folder, has_locks=has_locks)
            path.unlink(missing_ok=True)

    def renew() -> None:
        os.utime(path)
        publish(path, partial(confirm_lease, folder))

    _held[folder] = token
    renewal = Poller("lease", RENEWAL_SECONDS, renew)
    renewal.start()
    try:
        yield
    finally:
        renewal.stop()
        del _held[folder]
        with suppress(OSError):  # then it lapses
            if _holds(folder, token):
                discard(path)


def _wait_until_lapsed(folder: Path, *, has_locks: bool) -> None:
    """Wait for another driver's lease to run out. Raises if that driver renews it."""
    first = _read_lease(folder)
    if first is None or (seconds := min(first.seconds_left(folder, has_locks=has_locks), LEASE_SECONDS)) <= 0:
        return
    log.info(
        "%s was just in use by %s. Waiting up to %.0f s to see whether that has ended.",
        address_of(folder),
        first,
        seconds,
    )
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
    if not (bucket := bucket_of(folder)):
        return _parse_lease(folder / LEASE_NAME)
    with tempfile.TemporaryDirectory() as scratch:  # the copy's own file is the lease that was taken there
        bucket.get(path := Path(scratch, address_of(folder), LEASE_NAME))
        return _parse_lease(path)


def _parse_lease(path: Path) -> _Lease | None:
    try:
        with path.open() as file:  # opening it is what makes NFS ask its server
            token, host, process = file.read().split()
            return _Lease(token, host, process, renewed=os.fstat(file.fileno()).st_mtime)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _holds(folder: Path, token: str) -> bool:
    asked, lease = time.monotonic(), _read_lease(folder)
    holds = lease is not None and lease.token == token
    if holds and bucket_of(folder):
        _confirmed[folder] = asked
    return holds


def _probe_lock(folder: Path) -> bool | None:
    """Whether the kernel's lock is free; None on a file system without locks."""
    try:
        with (folder / LOCK_NAME).open() as file:
            return _try_lock(file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return True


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

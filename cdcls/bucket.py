"""Objects in S3 and Google Cloud Storage, and their copies on a disk.

A copy's path ends in its object's address, as `CACHE/s3:/bucket/key` does, so one path names both.
"""

import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cdcls.errors import InputError, is_full_disk
from cdcls.storage import atomic_write

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 900.0  # seconds of an outage that are waited out
THREADS = 16  # requests at a time

_ADDRESS = re.compile(r"(?:^|/)(s3|gs):(?:/+|$)(.*)", re.DOTALL)  # `Path` makes one slash of two
_REFUSALS = {  # what no waiting mends, by the server's words
    r"NO_SUCH_BUCKET|Bucket '.*' not found|NOT_FOUND": "Create the bucket, or correct its name.",
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|(Expired|Invalid)Token|PERMISSION_DENIED|UNAUTHENTICATED": (
        "Give this machine credentials that may use the bucket: a role, AWS_PROFILE, AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS."
    ),
}


def is_address(path: str | Path) -> bool:
    """Whether this is a bucket's address itself, and not a path on a disk."""
    return str(path).startswith(("s3:/", "gs:/"))


def address_of(path: str | Path) -> str:
    """The address in a bucket that a path stands for, or else the path."""
    if not (found := _ADDRESS.search(str(path))):
        return str(path)
    if not re.fullmatch(r"[\w.-]+(/[^?]*)?", found[2]) or ".." in found[2].split("/"):
        raise InputError(  # without the address, which may hold a secret
            f"An address has to be {found[1]}://BUCKET/FOLDER, with no `..`, options or credentials. Give those in the "
            "environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    return f"{found[1]}://{Path(found[2])}"


def bucket_of(path: str | Path) -> "Bucket | None":
    found = _ADDRESS.search(str(path))
    return found and _bucket(found[1], _key(path).partition("/")[0])


class Stamp(NamedTuple):
    """What tells the versions of an object apart. A download gives its copy the same."""

    size: int
    written: int  # in whole seconds, as S3 keeps it

    def matches(self, path: Path) -> bool:
        return path.is_file() and self == (path.stat().st_size, int(path.stat().st_mtime))


class Bucket:
    """A bucket that has answered once is waited for when it fails. Before that, an error is the user's to mend."""

    def __init__(self, scheme: str, name: str) -> None:
        self.scheme, self.name = scheme, name
        self.has_answered = False
        self._deadline: float | None = None  # during an outage

    @cached_property
    def _files(self) -> Any:
        from pyarrow import fs

        if self.scheme == "gs":
            return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=10))
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=None if endpoint else fs.resolve_s3_region(self.name),
            connect_timeout=5,
            request_timeout=20,
            allow_delayed_open=True,  # a small object takes one request, not three
        )

    def list(self, folder: Path, *, recursive: bool = True) -> dict[Path, Stamp]:
        """The objects in a folder, by their paths below it."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(_key(folder), allow_not_found=False, recursive=recursive)  # True hides a lost bucket
        found = self._ask(folder, lambda: self._files.get_file_info(selector)) or []
        named = {info.path.removeprefix(f"{_key(folder)}/"): info for info in found if info.is_file}
        inside = (name for name in named if {"", ".."}.isdisjoint(name.split("/")))
        return {folder / name: Stamp(named[name].size, int(named[name].mtime.timestamp())) for name in inside}

    def stamp(self, path: Path) -> Stamp | None:
        info = self._ask(path, lambda: self._files.get_file_info(_key(path)))
        return Stamp(info.size, int(info.mtime.timestamp())) if info and info.is_file else None

    def get(self, path: Path, stamp: Stamp | None = None) -> bool:
        """Download an object, if there is one. Without a `stamp` from a listing, it may be changing."""

        def download() -> int:
            with self._files.open_input_file(_key(path)) as source, draft.open("wb") as file:
                shutil.copyfileobj(source, file, min(source.size(), 2**25) or 1)
                return file.tell()

        try:
            with atomic_write(path) as draft:
                # Its size is asked for before its content, so an object that grew in between comes cut short.
                while (size := self._ask(path, download)) is not None and (stamp := stamp or self.stamp(path)):
                    if size == stamp.size:
                        os.utime(draft, (stamp.written, stamp.written))
                        return True
                    stamp = None
                raise FileNotFoundError
        except FileNotFoundError:
            return False

    def get_changed(self, stored: dict[Path, Stamp]) -> None:
        """Download those of the listed objects that have no copy yet, or an older one."""
        changed = [path for path, stamp in stored.items() if not stamp.matches(path)]
        if len(changed) > 1000 or sum(stored[path].size for path in changed) > 1e9:
            log.info("Downloading %s files from %s", f"{len(changed):,}", address_of(os.path.commonpath(changed)))
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self.get, changed, map(stored.get, changed)))

    def put(self, path: Path, check: Callable[[], None] = lambda: None) -> None:
        """Upload a file. `check` may forbid it, and is asked again after each wait."""
        content = path.read_bytes()

        def upload() -> bool:  # not with `pyarrow.fs.copy_files`, which ignores a refusal of the last request
            with self._files.open_output_stream(_key(path), compression=None) as target:
                target.write(content)
            return True

        # On a thread, where no signal can come between opening and writing. That would store an empty object.
        with ThreadPoolExecutor(1) as thread:
            if not self._ask(path, lambda: thread.submit(upload).result(), check):
                raise InputError(f"{address_of(path)} cannot be written. Create the bucket, or correct its name.")

    def delete(self, path: Path) -> None:
        self._ask(path, lambda: self._files.delete_file(_key(path)))

    def _ask(self, path: Path, request: Callable[[], T], check: Callable[[], None] = lambda: None) -> T | None:
        """The answer to a request, or None if there is no such object."""
        while True:
            check()
            try:
                answer = request()
            except FileNotFoundError:
                answer = None
            except OSError as error:
                if error.filename or is_full_disk(error):  # of our own disk
                    raise
                self._wait_or_raise(address_of(path), re.sub(r".*AWS Error | \(Request ID.*", "", str(error)))
                continue
            self.has_answered, self._deadline = self.has_answered or answer is not None, None
            return answer

    def _wait_or_raise(self, address: str, cause: str) -> None:
        remedy = next((remedy for words, remedy in _REFUSALS.items() if re.search(words, cause)), None)
        message = f"{address} is an address that cannot be used ({cause}). "
        message += remedy or "Check the network, and AWS_ENDPOINT_URL if it is set."
        if not self.has_answered:
            raise InputError(message) from None
        if not remedy and self._deadline is None:
            self._deadline = time.monotonic() + PATIENCE
            log.warning("%s does not answer (%s). Trying again for %.0f min.", address, cause, PATIENCE / 60)
        if remedy or time.monotonic() > (self._deadline or math.inf):
            raise OSError(f"{message} Then run this again: nothing finished is lost.") from None
        try:
            time.sleep(1)
        except KeyboardInterrupt:
            self._deadline = -math.inf  # or the command would wait again, to store that it was interrupted
            raise


_bucket = cache(Bucket)


def _key(path: str | Path) -> str:
    """BUCKET/KEY, as pyarrow names an object."""
    return address_of(path).partition("://")[2]

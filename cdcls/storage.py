"""Files: reading text, and writing so that a kill or a full disk leaves the old state or the new, never a mix."""

import io
import logging
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from charset_normalizer import from_bytes

from cdcls.digests import digest
from cdcls.errors import InputError

log = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_HOST = digest(socket.gethostname())[:8]
_DRAFT_NAME = re.compile(r"\..+\.(?P<host>[0-9a-f]{8})(-(?P<pid>\d{1,9})-[0-9a-f]{8})?\.partial")


def decode_text(raw: bytes, path: Path, remedy: str, encoding: str | None = None) -> str:
    """The text of a file in Unicode, Windows-1252 or the named encoding, with line feeds for line endings."""
    if not encoding:
        match = from_bytes(raw, cp_isolation=_ENCODINGS).best()
        if match is None:
            raise InputError(f"{path} is not text in Unicode or Windows-1252. {remedy}")
        encoding = match.encoding
        if encoding == "cp1252":  # a few short words of another script can pass for it
            log.warning("%s was read as Windows-1252. Do its letters look wrong? %s", path, remedy)
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except UnicodeError as error:
        raise InputError(f"{path} is not text in {encoding} ({error}). {remedy}") from None
    return text.replace("\ufeff", "").rstrip("\x1a")


@contextmanager
def atomic_write(path: Path, *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write a file or folder to. It takes `path`'s name once whole.

    A folder that is not empty gives way only with `replace_folder`. What it holds under other names is carried over.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        else:
            remove_abandoned_drafts(path.parent)
        if replace_folder and path.is_dir():
            _swap_folders(draft, path)
        else:
            draft.replace(path)
    finally:
        remove(draft)


def _swap_folders(draft: Path, path: Path) -> None:
    # A kill in between leaves the old folder under this name, which is visible and is never cleaned up.
    old = path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:4]}.old"))
    try:
        draft.rename(path)
    except BaseException:
        old.rename(path)
        raise
    for entry in list(old.iterdir()):
        if not (path / entry.name).exists():
            entry.rename(path / entry.name)
    old.rename(draft)


def remove_abandoned_drafts(folder: Path) -> None:
    """Remove the half-written folders that killed processes left in a folder.

    Whether a process of another machine lives cannot be known, so its draft stays for a day.
    """
    for draft in folder.glob(".*.partial"):
        named = _DRAFT_NAME.fullmatch(draft.name)
        with suppress(FileNotFoundError):  # its writer has just finished
            if named and draft.is_dir():
                killed = named["pid"] and named["host"] == _HOST and not psutil.pid_exists(int(named["pid"]))
                if killed or time.time() - draft.stat().st_mtime > 24 * 3600:
                    remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def require_empty_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another --out.")

"""Files: naming by a hash, reading text, and writing so that a kill or a full disk leaves the old file whole."""

import hashlib
import io
import json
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
from typing import Any

import psutil

from cdcls.errors import InputError

log = logging.getLogger(__name__)


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


_HOST = digest(socket.gethostname())[:8]
_DRAFT_NAME = re.compile(r"\..+\.(?P<host>[0-9a-f]{8})(-(?P<pid>\d{1,9})-[0-9a-f]{8})?\.partial")


def detect_encoding(raw: bytes) -> str:
    """A file's encoding, by its words that are not ASCII. Each counts once: chardet takes repeated labels for noise."""
    import chardet

    words = dict.fromkeys(re.findall(rb"(?<![a-zA-Z])[a-zA-Z]*+[\x80-\xff][@-\xff]*", raw))
    sample = raw if b"\0" in raw else b" ".join(words)  # UTF-16 cannot be cut into words byte by byte
    return chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"] or "utf-8"


def decode_text(raw: bytes, path: Path, remedy: str, encoding: str | None = None) -> str:
    """The text of a file, with line feeds for line endings."""
    if not encoding:
        encoding = detect_encoding(raw)
        if not encoding.lower().startswith("utf"):
            log.warning(
                "%s is not in Unicode, and is read as %s. Do its letters look wrong? %s", path, encoding, remedy
            )
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except UnicodeError as error:
        raise InputError(f"{path} is not text in {encoding} ({error}). {remedy}") from None
    return text.replace("\ufeff", "").rstrip("\x1a")


@contextmanager
def atomic_write(path: Path, *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write a file or folder to. It takes `path`'s name once whole.

    A folder that exists stays itself, for it may be a mount point, private, or the working directory. The draft lies
    inside it, and its files move up. They replace their namesakes only with `replace_folder`, and nothing else.
    """
    in_place = path.is_dir() and (replace_folder or is_empty(path))
    home = path if in_place else path.parent
    home.mkdir(parents=True, exist_ok=True)
    draft = draft_of(home / (path.name or "draft"))
    try:
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        else:
            remove_abandoned_drafts(home)
        if in_place and draft.is_dir():
            _move_files(draft, path)
        else:
            draft.replace(path)
    finally:
        remove(draft)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def _move_files(draft: Path, folder: Path) -> None:
    """All old files leave before a new one arrives. A kill in between leaves them in `old`, which is never removed."""
    old = folder / f"{uuid.uuid4().hex[:8]}.old"
    names = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    moves = [(folder / name, old / name) for name in names if (folder / name).is_file()]
    moves += [(draft / name, folder / name) for name in names]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        remove(old)
        raise
    remove(old)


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


def is_empty(folder: Path, *besides: str) -> bool:
    """Whether a folder holds only drafts, these names, and the lost+found of a new disk."""
    return all(name in (*besides, "lost+found") or _DRAFT_NAME.fullmatch(name) for name in os.listdir(folder))


def refuse_address(path: str | os.PathLike[str]) -> None:
    """Raise for an address such as s3://bucket/run, also if `Path` has made s3:/bucket/run of it."""
    if scheme := re.match(r"[\w.+@-]{2,}:(?=/|$)", os.fspath(path)):
        shown = re.sub(r"(?<=:/)(/?).*@|\?.*", r"\1…", os.fspath(path))  # it may hold a password or a signature
        raise InputError(
            f"{shown} is an address ({scheme[0]}//), where a path on a disk is needed. Copy the files or mount the "
            "storage. Only studies and datasets may lie in a bucket, at s3:// or gs://."
        )


def require_writable(folder: Path) -> None:
    """Fail now, and not after the work, if the folder cannot be made or filled."""
    refuse_address(folder)
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{folder} cannot be written: {nearest} is not a writable folder. Choose another --out.")


def require_empty_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and is_empty(folder)):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another --out.")
    require_writable(folder)

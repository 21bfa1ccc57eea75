"""A study in a bucket, as a folder: each machine works on a copy in its cache. For any other study these do nothing.

The copy has the record's JSON files. Each of its other files is empty until it is `fetched`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cdcls.bucket import bucket_of
from cdcls.data.cache import cache_path, local_copy
from cdcls.storage import draft_of, remove, remove_abandoned_drafts

_RECORD = ("images.npz", "source.npz", "targets", "backbones", "trials", "trainings", "attempts")  # and study.json
_VIEWS = ("mlflow", "registry", "report", "report.html")


def study_copy(path: Path) -> Path:
    return local_copy(path, "studies")


def private_copy(folder: Path) -> Path:
    """A new, empty copy for one worker. It is named as a draft, so the next worker removes it once it is abandoned."""
    if not (bucket := bucket_of(folder)):
        return folder
    bucket.has_answered = True  # the driver's requests, so an outage at the worker's start is waited out too
    home = draft_of(cache_path("studies/worker"))
    remove_abandoned_drafts(home.parent)
    return home / study_copy(folder).relative_to(home.parent)


def update_copy(folder: Path) -> None:
    """Make the copy follow the bucket, where a driver may be writing."""
    if not (bucket := bucket_of(folder)):
        return
    manifest, page = folder / "study.json", folder / "report.html"
    known = _study_id(manifest)
    exists = manifest in bucket.list(folder, recursive=False) and bucket.get(manifest)  # before the trials it counts
    if not exists or _study_id(manifest) != known:
        for name in (*_RECORD, *_VIEWS, *([] if exists else [manifest.name])):
            remove(folder / name)
    listed = bucket.list(folder) if exists else {}
    stored = {path: each for path, each in listed.items() if path.relative_to(folder).parts[0] in _RECORD and each.size}
    entries = {path: stamp for path, stamp in stored.items() if path.suffix == ".json"}
    for path in (path for name in _RECORD for path in [folder / name, *(folder / name).rglob("[!.]*")]):
        current = path in stored and (path in entries or is_unfetched(path) or stored[path].matches(path))
        if path.is_file() and not current:
            path.unlink()
    for path in stored.keys() - entries.keys():
        expect(path)
    bucket.get_changed(entries)
    newest = max((stamp.written for stamp in listed.values()), default=0)
    for path in entries:
        if path.exists() and path.stat().st_mtime >= newest:  # it may be written again within the same second
            os.utime(path, (0, 0))
    if page in listed and not (page.exists() and page.stat().st_mtime >= listed[page].written):
        bucket.get(page)


def expect(path: Path) -> None:
    """Note that the bucket has this file."""
    if bucket_of(path) and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def is_unfetched(path: Path) -> bool:
    return bool(bucket_of(path)) and path.exists() and not path.stat().st_size


def fetched(path: Path) -> Path:
    """A file of the study, ready to be read if there is such a file."""
    path = study_copy(path)
    if (bucket := bucket_of(path)) and (not path.exists() or is_unfetched(path)):
        bucket.get(path)
    return path


def publish(path: Path, check: Callable[[], None] = lambda: None) -> None:
    if bucket := bucket_of(path):
        bucket.put(path, check)


def discard(path: Path) -> None:
    """Remove a file from the study, wherever that is."""
    if bucket := bucket_of(path):
        bucket.delete(path)
    remove(path)


@contextmanager
def in_step_with_bucket(folder: Path) -> Iterator[None]:
    """Download a folder of the study, and afterwards store what the body has changed in it."""
    if not (bucket := bucket_of(folder)):
        yield
        return
    bucket.get_changed(stored := bucket.list(folder))
    before = {path: path.stat().st_mtime_ns for path in stored if path.exists()}
    yield
    files = filter(Path.is_file, folder.rglob("[!.]*"))
    for path in sorted(files, key=lambda path: -len(path.parts)):  # an index at the top goes last
        if path.stat().st_mtime_ns != before.get(path):
            bucket.put(path)
    for path in before:
        if not path.exists():
            bucket.delete(path)


def evict(path: Path) -> None:
    """Free the disk of what the bucket has."""
    if bucket_of(path):
        remove(path)


def _study_id(manifest: Path) -> list[bytes]:
    return re.findall(rb'"id": *"(\w+)"', manifest.read_bytes())[:1] if manifest.exists() else []

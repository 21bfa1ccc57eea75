"""The cache folder. Everything in it can be rebuilt, so it may be moved or deleted between runs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from joblib import cpu_count

from cdcls.bucket import address_of, bucket_of, is_address
from cdcls.errors import InputError
from cdcls.storage import atomic_write, refuse_address, remove

SECTIONS = ("pixels", "scans", "unpacked", "builtin", "datasets", "studies")

Item = TypeVar("Item")
T = TypeVar("T")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cdcls"
    root = os.environ.get("CDCLS_CACHE") or default
    refuse_address(root)
    return Path(root).expanduser().absolute()


def cache_path(name: str) -> Path:
    """The place of SECTION/NAME. Only its owner may enter a section, for it holds images and their names."""
    path = cache_root() / name
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent.stat().st_mode & 0o077:  # as an earlier release left it
        path.parent.chmod(0o700)
    return path


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The path of a cached file or folder. If it is absent, one process builds it while the others wait."""
    path = cache_path(name)
    if not path.exists():
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                for leftover in path.parent.glob(f".{path.name}.*.partial"):
                    remove(leftover)
                with atomic_write(path) as draft:
                    build(draft)
    return path


def local_copy(path: str | Path, section: str = "datasets") -> Path:
    """Where this machine keeps what lies at an address in a bucket. Any other path stays as it is."""
    if not is_address(path):
        return Path(path)
    scheme, _, key = address_of(path).partition("//")
    return cache_path(f"{section}/{scheme}") / key


def downloaded(address: str, *, with_its_folder: bool = False) -> str:
    """The path of a folder or a file that may lie in a bucket. Only what has changed there is downloaded."""
    if not (is_address(address) and (bucket := bucket_of(address))):
        return address
    path = local_copy(address)
    with FileLock(cache_path("datasets/.lock")):
        stored = bucket.list(folder := path)
        if not stored and (stamp := bucket.stamp(path)):
            stored = bucket.list(folder := path.parent) if with_its_folder else {path: stamp}
        if not stored:
            raise InputError(f"{address} does not exist. Give a folder of images or a label file.")
        for gone in [each for each in folder.rglob("*") if each.is_file() and each not in stored]:
            gone.unlink()
        bucket.get_changed(stored)
    return str(path)


def cache_bytes() -> int:
    files = (file for section in SECTIONS for file in (cache_root() / section).rglob("*"))
    return sum(file.stat().st_size for file in files if file.is_file())


def clear_cache() -> None:
    """Remove our own sections only: CDCLS_CACHE may name a folder that holds other things."""
    for section in SECTIONS:
        remove(cache_root() / section)


def map_in_threads(function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Like `map`, on several cores, and never more than a few results ahead of the reader."""
    threads, remaining = min(cpu_count(), 16), iter(items)
    pending: deque[Future[list[T]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(remaining, 16)):
            pending.append(pool.submit(list, map(function, chunk)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()

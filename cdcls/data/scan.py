"""Checking and hashing every image once. The result is kept until the file changes."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from cdcls.data.cache import cache_root, in_threads
from cdcls.data.images import UnreadableImage, decode, read_bytes
from cdcls.digests import digest
from cdcls.storage import write_text

log = logging.getLogger(__name__)


class Scan(NamedTuple):
    stamp: str
    digest: str = ""
    width: int = 0
    height: int = 0
    bits: int | None = None
    problem: str | None = None


def scan_files(paths: Sequence[str], dataset_path: str) -> list[Scan]:
    index = cache_root() / "scans" / f"{digest(os.path.abspath(dataset_path))}.json"
    try:
        known = {path: Scan(*fields) for path, fields in json.loads(index.read_bytes()).items()}
    except (OSError, ValueError, TypeError):
        known = {}
    stale = [path for path in paths if path not in known or known[path].stamp != _stamp(path)]
    if stale:
        if len(stale) > 5000:
            log.info("Checking %s images of %s", f"{len(stale):,}", dataset_path)
        known.update(zip(stale, in_threads(_scan, stale), strict=True))
        write_text(index, json.dumps(known))
    return [known[path] for path in paths]


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "absent"
    # The change time catches a replacement that kept the size and the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _scan(path: str) -> Scan:
    stamp = _stamp(path)
    try:
        raw = read_bytes(path)
        info = decode(raw, thumbnail=True).info
    except UnreadableImage as problem:
        return Scan(stamp, problem=str(problem))
    width, height = info["size"]
    return Scan(stamp, hashlib.sha256(raw).hexdigest()[:16], width, height, info.get("bits"))

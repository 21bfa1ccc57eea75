"""Checking and hashing every image once. What was found in a sound file is kept until the file changes."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cdcls.data.cache import cache_root, map_in_threads
from cdcls.data.decoding import DECODER, Picture, UnreadableImage, decode, read_bytes
from cdcls.data.scale import Levels, has_alpha
from cdcls.digests import digest
from cdcls.storage import write_text

log = logging.getLogger(__name__)


class Scan(NamedTuple):
    stamp: str
    digest: str = ""
    width: int = 0
    height: int = 0
    levels: Levels | None = None  # if it has more than eight bits
    flat: bool = False  # nearly all of it has a few values, as a mask has
    format: str = ""
    deep_alpha: bool = False  # it has more than eight bits and an alpha band
    problem: str | None = None


def scan_files(paths: Sequence[str], dataset_path: str) -> list[Scan]:
    index = cache_root() / "scans" / f"{digest([DECODER, os.path.abspath(dataset_path)])}.json"
    try:
        known = {path: Scan(*fields) for path, fields in json.loads(index.read_bytes()).items()}
    except (OSError, ValueError, TypeError):
        known = {}
    stale = [path for path in paths if path not in known or known[path].stamp != _stamp(path)]
    if len(stale) > 5000:
        log.info("Checking %s images of %s", f"{len(stale):,}", dataset_path)
    known.update(zip(stale, map_in_threads(_scan, stale), strict=True))
    # A problem may pass while the file stays as it is: a network comes back, a decoder is installed.
    if any(not known[path].problem for path in stale):
        write_text(index, json.dumps({path: scan for path, scan in known.items() if not scan.problem}))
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
        picture, size, image_format = decode(raw, thumbnail=True)
    except UnreadableImage as problem:
        return Scan(stamp, problem=str(problem))
    levels, alpha = (Levels.of(picture), has_alpha(picture)) if isinstance(picture, np.ndarray) else (None, False)
    return Scan(stamp, hashlib.sha256(raw).hexdigest()[:16], *size, levels, _is_flat(picture), image_format, alpha)


def _is_flat(picture: Picture) -> bool:
    if isinstance(picture, Image.Image):
        counts = picture.resize((32, 32), Image.Resampling.NEAREST).convert("L").histogram()
    else:
        sample = picture[:: 1 + picture.shape[0] // 33, :: 1 + picture.shape[1] // 33]
        counts = np.unique(sample, return_counts=True)[1].tolist()
    return sum(sorted(counts)[-6:]) >= 0.8 * sum(counts)

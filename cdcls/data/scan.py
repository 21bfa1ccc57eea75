"""Checking and hashing every image once. What was found in a sound file is kept until the file changes."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cdcls.data.cache import cache_path, map_in_threads
from cdcls.data.decoding import DECODER, Picture, UnreadableImage, decode, patient_of, read_bytes
from cdcls.data.scale import Levels
from cdcls.storage import digest, write_text

log = logging.getLogger(__name__)

_JPEG_START = b"\xff\xd8\xff"
_SKETCH_SIDE = 32


class Scan(NamedTuple):
    stamp: str
    digest: str = ""  # of the file
    width: int = 0
    height: int = 0
    levels: Levels | None = None  # if it has more than eight bits
    flat: bool = False  # nearly all of it has a few values, as a mask has
    patient: str | None = None  # as a DICOM file names them
    identity: str = ""  # a digest of the decoded pixels
    sketch: str = ""
    problem: str | None = None


def scan_files(paths: Sequence[str], dataset_path: str) -> list[Scan]:
    index = cache_path(f"scans/{digest([DECODER, Scan._fields, os.path.abspath(dataset_path)])}.json")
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
        picture = decode(raw)
    except UnreadableImage as problem:
        return Scan(stamp, problem=str(problem))
    small: Picture
    if isinstance(picture, np.ndarray):
        size, levels, small = (picture.shape[1], picture.shape[0]), Levels.of(picture), picture
        pixels = picture.astype("<f4").tobytes()
    else:
        size, levels, small = picture.size, None, _reduced(picture)
        pixels = picture.tobytes()
    flat = _is_flat(small if raw.startswith(_JPEG_START) else picture)
    identity = _hashed(b"%d %d " % size + pixels)
    return Scan(stamp, _hashed(raw), *size, levels, flat, patient_of(raw), identity, _sketch(small))


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _reduced(image: Image.Image) -> Image.Image:
    """The image at down to an eighth of its size, where a JPEG's noise has averaged out."""
    return image.reduce(max(factor for factor in (1, 2, 4, 8) if factor == 1 or 32 * factor <= min(image.size)))


def _is_flat(picture: Picture) -> bool:
    if isinstance(picture, Image.Image):
        counts = picture.resize((32, 32), Image.Resampling.NEAREST).convert("L").histogram()
    else:
        sample = picture[:: 1 + picture.shape[0] // 33, :: 1 + picture.shape[1] // 33]
        counts = np.unique(sample, return_counts=True)[1].tolist()
    return sum(sorted(counts)[-6:]) >= 0.8 * sum(counts)


def grey(picture: Picture) -> Image.Image:
    """The picture in one band of floats from 0 to 255. One of more than eight bits is stretched to that range."""
    if isinstance(picture, Image.Image):
        return picture.convert("F")
    values = np.nan_to_num(np.atleast_3d(picture)[..., :3].mean(2, np.float32), posinf=0, neginf=0)
    return Image.fromarray(np.float32(255) * (values - values.min()) / (np.ptp(values) or 1))


def _sketch(picture: Picture) -> str:
    """256 bits that say where an image is brighter than around. Resizing, saving and light hardly change them."""
    pixels = np.asarray(grey(picture).resize((_SKETCH_SIDE, _SKETCH_SIDE), Image.Resampling.BILINEAR))
    details = _NARROW @ pixels @ _NARROW.T - _WIDE @ pixels @ _WIDE.T
    # Not zero, or the bits of an even background would follow a JPEG's noise.
    return np.packbits(details > 0.1 * np.abs(details).mean() + 0.01).tobytes().hex()


def _blur_and_halve(sigma: float) -> np.ndarray:
    distances = np.arange(0.5, _SKETCH_SIDE, 2)[:, None] - np.arange(_SKETCH_SIDE)
    weights = np.exp(-0.5 * np.square(distances / sigma))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


_NARROW, _WIDE = _blur_and_halve(0.9), _blur_and_halve(1.6)

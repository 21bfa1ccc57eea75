"""The list of images that have trained or chosen a study's models. Each is known by a hash of its content."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from search.record.arrays import read_arrays, write_arrays
from search.record.entries import Manifest
from search.record.folder import target_path
from search.record.formats import tracks_used_images

_NAME = "images.npz"


class UsedImages(NamedTuple):
    source: set[str]
    inherited: set[str]  # they trained or chose the model, or the settings, that the study starts from


def write_used_images(folder: Path, images: UsedImages) -> None:
    write_arrays(folder / _NAME, {name: np.array(sorted(each), "S") for name, each in images._asdict().items()})


def read_used_images(folder: Path, manifest: Manifest) -> UsedImages:
    if not tracks_used_images(manifest.format):  # the next launch writes the file
        return UsedImages(set(), set())
    arrays = read_arrays(folder / _NAME)
    return UsedImages(_texts(arrays["source"]), _texts(arrays["inherited"]))


def all_used_images(folder: Path, manifest: Manifest) -> set[str]:
    """The digests of all images that can no longer test this study's winner fairly."""
    used = read_used_images(folder, manifest)
    digests = used.source | used.inherited
    for name in (name for name, info in manifest.targets.items() if "select" in info.parts):
        arrays = read_arrays(target_path(folder, manifest, name))
        digests |= _texts(arrays["digests"][arrays["select"]])
    return digests


def _texts(digests: Iterable[bytes]) -> set[str]:
    return {each.decode() for each in digests}

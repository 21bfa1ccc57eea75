"""Which images have trained or chosen a study's models. Each is known by its content's digest."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from search.record.arrays import read_arrays, write_arrays
from search.record.entries import Head
from search.record.folder import target_path

_NAME = "images.npz"


class UsedImages(NamedTuple):
    source: set[str]
    inherited: set[str]  # they trained or chose the model, or the settings, that the study starts from


def write_used_images(folder: Path, images: UsedImages) -> None:
    write_arrays(folder / _NAME, {name: np.array(sorted(each), "S") for name, each in images._asdict().items()})


def read_used_images(folder: Path, head: Head) -> UsedImages:
    if head.format < 3:  # the next launch writes the file
        return UsedImages(set(), set())
    arrays = read_arrays(folder / _NAME)
    return UsedImages(_texts(arrays["source"]), _texts(arrays["inherited"]))


def spent_images(folder: Path, head: Head) -> set[str]:
    """All that can no longer test this study's winner fairly."""
    used = read_used_images(folder, head)
    spent = used.source | used.inherited
    for name in (name for name, facts in head.targets.items() if "select" in facts.parts):
        arrays = read_arrays(target_path(folder, head, name))
        spent |= _texts(arrays["digests"][arrays["select"]])
    return spent


def _texts(digests: Iterable[bytes]) -> set[str]:
    return {each.decode() for each in digests}

"""Decoded images in a memory-mapped uint8 file, named by their content, that all trials on a machine share."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image

from cdcls.data.cache import cached, map_in_threads
from cdcls.data.dataset import Dataset
from cdcls.data.decoding import DECODER
from cdcls.data.images import CROPS, RESIZE_RATIO, read_image, square_view
from cdcls.digests import digest

log = logging.getLogger(__name__)

Pixels: TypeAlias = np.ndarray  # (N, side, side, 3) uint8


def evaluation_pixels(dataset: Dataset, size: int, crop: str = "center") -> Pixels:
    return _pixels(dataset, size, CROPS[crop])


def training_pixels(dataset: Dataset, size: int) -> Pixels:
    """Whole images, squashed to squares. Crops are drawn in the original proportions, which undoes that."""
    return _pixels(dataset, training_side(dataset, size), square_view)


def training_side(dataset: Dataset, size: int) -> int:
    """The side at which training images are cached: 1.5 × the input, which keeps detail for small crops."""
    return min(int(1.5 * size), int(dataset.sizes.max()))


def _pixels(dataset: Dataset, side: int, view: Callable[[Image.Image, int], np.ndarray]) -> Pixels:
    def build(draft: Path) -> None:
        if len(dataset) > 5000:
            log.info("Caching %s images of %s", f"{len(dataset):,}", dataset.spec.path)
        with draft.open("wb") as file:  # written, not mapped: memory stays flat, and a full disk is an OSError
            file.writelines(
                map_in_threads(lambda path: view(read_image(path, dataset.scale), side).tobytes(), dataset.paths)
            )

    name = f"pixels/{digest([DECODER, view.__name__, RESIZE_RATIO, dataset.spans, dataset.digests])}-{side}.u8"
    path = cached(name, build)
    if path.stat().st_size != len(dataset) * side * side * 3:  # cut short while the cache was being moved
        path.unlink(missing_ok=True)
        path = cached(name, build)
    return np.memmap(path, dtype=np.uint8, mode="r", shape=(len(dataset), side, side, 3))

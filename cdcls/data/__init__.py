"""Layouts on disk → one list of (image, class, group) → cached pixels. Nothing here imports torch."""

from cdcls.data.cache import cache_root, clear_cache
from cdcls.data.dataset import Dataset, Pixels, evaluation_pixels, open_dataset, training_pixels, training_side
from cdcls.data.images import ImageLike, evaluation_view, read_image
from cdcls.data.scale import Scale
from cdcls.data.spec import BUILTIN_PREFIX, DataSpec

__all__ = [
    "BUILTIN_PREFIX",
    "DataSpec",
    "Dataset",
    "ImageLike",
    "Pixels",
    "Scale",
    "cache_root",
    "clear_cache",
    "evaluation_pixels",
    "evaluation_view",
    "open_dataset",
    "read_image",
    "training_pixels",
    "training_side",
]

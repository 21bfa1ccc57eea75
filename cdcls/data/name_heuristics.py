"""Telling from its name whether a file or folder is a split, a photo or a mask."""

import re

_WORD = re.compile(r"[^\W\d_]+|\d+")
_SPLITS = {
    **dict.fromkeys(["train", "training", "base"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing", "novel"], "test"),
}
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "segmentations", "gt", "truth", "groundtruth"}
PHOTO_WORDS = {"image", "images", "img", "imgs", "photo", "photos"}
DATASET_WORDS = {"image", "images", "img", "imgs", "data", "dataset", "classes"}
EXAMPLE_WORDS = {
    word + ending
    for word in ("example", "sample", "preview", "thumbnail", "thumb", "demo", "doc", "figure", "screenshot")
    for ending in ("", "s")
}


def words(name: str) -> list[str]:
    """Runs of letters and runs of digits, in lower case."""
    return _WORD.findall(name.casefold())


def is_split(name: str) -> bool:
    return name.lower() in _SPLITS


def split_in(name: str) -> str | None:
    """train, val, test or unlabelled, also of `test1`, `train_images`, `trainLabels.csv` and `x_valid`."""
    splits = _SPLITS | dict.fromkeys(["unlabeled", "unlabelled"], "unlabelled")
    stems = (re.sub("(set|data|images|labels|list)$", "", word) for word in reversed(words(name)))
    return next((splits[stem] for stem in stems if stem in splits), None)


def split_called(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def is_of_masks(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))

"""What the names of files and folders say, above all which of them are a dataset's splits."""

import re
from collections.abc import Collection
from pathlib import Path

from cdcls.data.spec import DataSpec
from cdcls.data.tree import Tree
from cdcls.errors import InputError, first_few

# Telling from its name whether a file or folder is a split, a photo or a mask.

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


def are_splits(names: Collection[str]) -> bool:
    """Whether at least half of the names are those of splits, and not all of the same."""
    splits = [split for name in names if (split := split_in(name))]
    return len(set(splits)) > 1 and 2 * len(splits) >= len(names)


def split_called(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def is_of_masks(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))


# Choosing among the folders, files, arrays or rows that are a dataset's splits.


def split_folders(folders: list[Path], tree: Tree) -> list[Path]:
    """The folders that are splits. One that is called `train`, among few or no other splits, may be full of trains."""
    exact = [folder for folder in folders if is_split(folder.name)]
    nested = not all(map(tree.has_own_images, exact))
    if len(exact) == len(folders) > 1 or (nested and 2 * len(exact) >= len(folders)):
        return exact
    named = [folder for folder in folders if split_in(folder.name) and "base" not in words(folder.name)]
    several = len({split_in(folder.name) for folder in named}) > 1 and 2 * len(named) >= len(folders)
    return named if several or exact == folders else []


def choose_split(
    place: Path, paths: list[Path], spec: DataSpec, default: str = "train"
) -> tuple[list[Path], DataSpec, list[str]]:
    """The paths of the wanted split, the spec with that wish fulfilled, and a note if the choice was ours."""
    by_split: dict[str | None, list[Path]] = {}
    for path in paths:
        by_split.setdefault(split_in(path.name), []).append(path)
    if list(by_split) == [None] or (len(by_split) == 1 and not spec.split):
        return paths, spec, []
    wanted = split_called(spec.split) if spec.split else default
    chosen = by_split.get(wanted) or [path for path in paths if path.name.partition(".")[0] == wanted]
    if not chosen:
        raise InputError(
            f"{place} has no {wanted!r} split. It has {first_few(path.name for path in paths)}. Name one with --split "
            "(in a study, `split:`), or give its path."
        )
    others = first_few(path.name for path in paths if path not in chosen)
    note = f"Reading {chosen[0].name}, not {others}. Name another split with --split or `split:`."
    return chosen, spec.model_copy(update={"split": None}), [] if spec.split else [note]


def choose_rows(file: Path, splits: list[str], spec: DataSpec) -> tuple[list[bool], list[str]]:
    """Which of a file's rows are of the wanted split, given each one's, and a note if the choice was ours."""
    names = sorted(set(splits))
    if spec.split == "all" or (len(names) < 2 and not spec.split):
        return [True] * len(splits), []
    if names == [""]:
        raise InputError(f"{file} is not divided into splits. Leave out the split {spec.split!r}.")
    wanted = spec.split or "train"
    chosen = [name for name in names if split_called(name.casefold()) == split_called(wanted.casefold())]
    chosen = chosen or [name for name in names if split_in(name) == split_called(wanted)]
    others = first_few(name or "the rows without a split" for name in names if name not in chosen)
    if not chosen:
        raise InputError(
            f"{file} has no {wanted!r} split. It has {others}. Name one with --split (in a study, `split:`), or `all`."
        )
    note = f"Reading {first_few(chosen)} of {file.name}, not {others}. Name another split with --split or `split:`."
    return [split in chosen for split in splits], [] if spec.split else [note]


def only(folder: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(
            f"{folder}: {first_few(path.name for path in paths)} could each be the dataset. Give the path of one."
        )
    return paths[0]

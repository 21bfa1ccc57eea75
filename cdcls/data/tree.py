"""A dataset's files and folders: walking them, and telling from their names which are splits or masks."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cdcls.data.decoding import HEADER_BYTES, IMAGE_SUFFIXES, is_dicom
from cdcls.data.spec import DataSpec
from cdcls.errors import InputError, first_few

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_SCANNERS_NAME = re.compile(r"[^.]*|.*\.([^.]*\d|ima|dic)", re.IGNORECASE)  # IM0001, 1.2.840.5, MR.0004.IMA
_WORD = re.compile(r"[^\W\d_]+|\d+")
_SPLITS = {
    **dict.fromkeys(["train", "training", "base"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing", "novel"], "test"),
}
MASK_WORDS = {"mask", "masks", "seg", "segmentation", "segmentations", "gt", "truth", "groundtruth"}
PHOTO_WORDS = {"image", "images", "img", "imgs", "photo", "photos"}


def is_image(path: str) -> bool:
    """Whether a path has an image's extension."""
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def stem_of(path: str) -> str:
    """The last component without an image's extension. Any other dot belongs to the name."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


def _is_image_file(path: str) -> bool:
    """Whether a file has an image's extension, or is a DICOM file without one. A DICOMDIR is only an index of those."""
    if is_image(path):
        return True
    name = os.path.basename(path)
    if name.upper() == "DICOMDIR" or not _SCANNERS_NAME.fullmatch(name) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return is_dicom(file.read(HEADER_BYTES))
    except OSError:
        return False


class Contents(NamedTuple):
    """The sorted paths of what lies directly in a folder."""

    folders: list[str]
    images: list[str]
    others: list[str]


class Tree:
    """The files below a folder, without hidden or system files and what `include` and `exclude` leave out."""

    def __init__(self, root: str | Path, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.root, self.include, self.exclude = Path(root), include, exclude
        self.matched: set[str] = set()
        self._contents: dict[str, Contents] = {}

    def relative(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def admits(self, path: str) -> bool:
        """Whether a path is read. `exclude` is about any file or folder, and `include` about images only."""
        wanted = not self.include or not _is_image_file(path) or self._matches(path, self.include)
        return not self._matches(path, self.exclude) and wanted

    def _matches(self, path: str, patterns: Sequence[str]) -> bool:
        """Whether a pattern matches the end of a path, or of a folder that it lies in, in any case."""
        if not patterns:
            return False
        own = PurePosixPath(self.relative(path).casefold())
        found = {
            pattern
            for pattern in patterns
            for place in (own, *own.parents[:-1])
            if place.match(pattern.casefold().removeprefix("**/"))
        }
        self.matched |= found
        return bool(found)

    def contents(self, folder: str | Path) -> Contents:
        if str(folder) not in self._contents:
            found = Contents([], [], [])
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        litter = entry.name.startswith((".", "~$")) or entry.name.lower() in _JUNK
                        if litter or not self.admits(entry.path):
                            continue
                        if entry.is_dir():
                            found.folders.append(entry.path)
                        elif _is_image_file(entry.path):
                            found.images.append(entry.path)
                        else:
                            found.others.append(entry.path)
            except OSError as error:
                raise InputError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
            self._contents[str(folder)] = Contents(*map(sorted, found))
        return self._contents[str(folder)]

    def folders(self, folder: str | Path) -> list[Path]:
        return [Path(path) for path in self.contents(folder).folders]

    def other_files(self, folder: str | Path) -> list[Path]:
        """A folder's own files that are not images."""
        return [Path(path) for path in self.contents(folder).others]

    def walk(self, folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[Contents]:
        """The contents of a folder and of all below it. Links are followed, except back into a folder above."""
        real = os.path.realpath(folder)
        if real not in _above:
            yield self.contents(folder)
            for subfolder in self.contents(folder).folders:
                yield from self.walk(subfolder, _above | {real})

    def images(self, folder: str | Path) -> Iterator[str]:
        for contents in self.walk(folder):
            yield from contents.images

    def has_images(self, folder: str | Path) -> bool:
        return any(self.images(folder))

    def has_own_images(self, folder: str | Path) -> bool:
        return bool(self.contents(folder).images)

    @cached_property
    def stems(self) -> set[str]:
        return {stem_of(path).casefold() for path in self.images(self.root)}


def words(name: str) -> list[str]:
    """Runs of letters and runs of digits, in lower case."""
    return _WORD.findall(name.casefold())


def is_of_masks(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))


def photo_name(path: str) -> tuple[str, ...]:
    """The words of a file's name that a photo and its mask have in common."""
    return tuple(word for word in words(stem_of(path)) if word not in MASK_WORDS and word not in PHOTO_WORDS)


def split_in(name: str) -> str | None:
    """train, val, test or unlabelled, also of `test1`, `train_images`, `trainLabels.csv` and `x_valid`."""
    splits = _SPLITS | dict.fromkeys(["unlabeled", "unlabelled"], "unlabelled")
    stems = (re.sub("(set|data|images|labels|list)$", "", word) for word in reversed(words(name)))
    return next((splits[stem] for stem in stems if stem in splits), None)


def are_splits(names: Collection[str]) -> bool:
    """Whether at least half of the names are those of splits, and not all of the same."""
    splits = [split for name in names if (split := split_in(name))]
    return len(set(splits)) > 1 and 2 * len(splits) >= len(names)


def split_folders(folders: list[Path], tree: Tree) -> list[Path]:
    """The folders that are splits. One that is called `train`, among few or no other splits, may be full of trains."""
    exact = [folder for folder in folders if folder.name.lower() in _SPLITS]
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
    splits = {split_in(path.name) for path in paths}
    if splits == {None} or (len(splits) == 1 and not spec.split):
        return paths, spec, []
    wanted = _usual_name(spec.split or default)
    chosen = [path for path in paths if split_in(path.name) == wanted]
    chosen = chosen or [path for path in paths if path.name.partition(".")[0] == wanted]
    notes = _explain_choice(place, [path.name for path in paths], [path.name for path in chosen], wanted, spec)
    return chosen, spec.model_copy(update={"split": None}), notes


def choose_rows(file: Path, splits: list[str], spec: DataSpec) -> tuple[list[bool], list[str]]:
    """Which of a file's rows are of the wanted split, given each one's, and a note if the choice was ours."""
    names = sorted(set(splits))
    if spec.split == "all" or (len(names) < 2 and not spec.split):
        return [True] * len(splits), []
    if names == [""]:
        raise InputError(f"{file} is not divided into splits. Leave out the split {spec.split!r}.")
    wanted = spec.split or "train"
    chosen = [name for name in names if _usual_name(name.casefold()) == _usual_name(wanted.casefold())]
    chosen = chosen or [name for name in names if split_in(name) == _usual_name(wanted)]
    notes = _explain_choice(file, names, chosen, wanted, spec, ", or `all`")
    return [split in chosen for split in splits], notes


def _usual_name(split: str) -> str:
    return _SPLITS.get(split.lower(), split)


def _explain_choice(
    place: Path, names: list[str], chosen: list[str], wanted: str, spec: DataSpec, or_else: str = ", or give its path"
) -> list[str]:
    """A note on the splits that are passed over, unless the user chose. If none is chosen, that is an error."""
    others = first_few(name or "the rows without a split" for name in names if name not in chosen)
    option = "with --split (in a study, `split:`)"
    if not chosen:
        raise InputError(f"{place} has no {wanted!r} split. It has {others}. Name one {option}{or_else}.")
    return [] if spec.split else [f"Reading {first_few(chosen)}, not {others}. Name another split {option}."]


def only(folder: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(
            f"{folder}: {first_few(path.name for path in paths)} could each be the dataset. Give the path of one."
        )
    return paths[0]

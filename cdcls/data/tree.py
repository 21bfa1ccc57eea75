"""Walking a dataset's folders, without hidden or system files and what `include` and `exclude` leave out."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cdcls.data.decoding import HEADER_BYTES, IMAGE_SUFFIXES, is_dicom
from cdcls.errors import InputError

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_SCANNERS_NAME = re.compile(r"[^.]*|.*\.([^.]*\d|ima|dic)", re.IGNORECASE)  # IM0001, 1.2.840.5, MR.0004.IMA


def is_image(path: str) -> bool:
    """Whether a path has an image's extension."""
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def stem_of(path: str) -> str:
    """The last component without an image's extension. Any other dot belongs to the name."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


def _is_image_file(path: str) -> bool:
    return is_image(path) or _is_bare_dicom(path)


def _is_bare_dicom(path: str) -> bool:
    """Whether a file without an image's extension is a DICOM file. A DICOMDIR is only an index of those."""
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

"""Walking a dataset's folders, without hidden or system files and what `include` and `exclude` leave out."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from cdcls.data.decoding import IMAGE_SUFFIXES
from cdcls.errors import InputError

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def stem_of(path: str) -> str:
    """The last component without an image's extension. Any other dot belongs to the name."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


class Tree:
    def __init__(self, root: str | Path, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self.root, self.include, self.exclude = Path(root), include, exclude
        self.matched: set[str] = set()
        self._children: dict[str, tuple[list[str], list[str]]] = {}

    def relative(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def admits(self, path: str) -> bool:
        """Whether a path is read. `exclude` is about any file or folder, and `include` about images only."""
        wanted = not self.include or not is_image(path) or self._matches(path, self.include)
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

    def children(self, folder: str | Path) -> tuple[list[str], list[str]]:
        """The paths of a folder's subfolders and of its files, sorted."""
        if str(folder) not in self._children:
            folders: list[str] = []
            files: list[str] = []
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        litter = entry.name.startswith((".", "~$")) or entry.name.lower() in _JUNK
                        if not litter and self.admits(entry.path):
                            (folders if entry.is_dir() else files).append(entry.path)
            except OSError as error:
                raise InputError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
            self._children[str(folder)] = sorted(folders), sorted(files)
        return self._children[str(folder)]

    def folders(self, folder: str | Path) -> list[Path]:
        return [Path(path) for path in self.children(folder)[0]]

    def other_files(self, folder: str | Path) -> list[Path]:
        """A folder's own files that are no images."""
        return [Path(path) for path in self.children(folder)[1] if not is_image(path)]

    def files(self, folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
        """Every file below a folder. Links are followed, except back into a folder above."""
        real = os.path.realpath(folder)
        if real not in _above:
            folders, files = self.children(folder)
            yield from files
            for subfolder in folders:
                yield from self.files(subfolder, _above | {real})

    def images(self, folder: str | Path) -> Iterator[str]:
        return filter(is_image, self.files(folder))

    def has_images(self, folder: str | Path) -> bool:
        return any(self.images(folder))

    def has_own_images(self, folder: str | Path) -> bool:
        return any(map(is_image, self.children(folder)[1]))

    @cached_property
    def stems(self) -> set[str]:
        return {stem_of(path).casefold() for path in self.images(self.root)}

"""Finding the files that a label file lists, also when its paths are another machine's."""

import os
import unicodedata
from collections import defaultdict
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

from cdcls.data.folders import has_images, is_image, walk_images
from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.errors import InputError, counted, some


class Listed(NamedTuple):
    path: str
    label: str
    group: str | None
    place: str  # in the label file, such as "line 7"


def locate(rows: list[Listed], file: Path, spec: DataSpec, layout: str, *, search_parent: bool) -> Listing:
    if not rows:
        raise InputError(f"{file} lists no labelled images{f' of the split {spec.split!r}' if spec.split else ''}.")
    root = _image_root(file, spec, search_parent)
    index = _Index(root)
    listing = Listing(layout, [])
    matches = [index.match(row.path) for row in rows]
    closest: dict[str, int] = defaultdict(int)
    for depth, paths in matches:
        for path in paths:
            closest[path] = max(closest[path], depth)

    owners: dict[str, Listed] = {}
    repeats = 0
    for row, (depth, candidates) in zip(rows, matches, strict=True):
        paths = [path for path in candidates if closest[path] == depth]  # the others are another row's file
        if not paths:
            listing.problems.append(f"{file}, {row.place}: {row.path} is missing from {root}")
        elif len(paths) > 1:
            raise InputError(
                f"{file}, {row.place}: {row.path} could be any of {some(paths, 3)}. "
                "List it with its folder and extension, or name the folder with --images or `images:`."
            )
        elif (owner := owners.setdefault(paths[0], row)) is row:
            listing.entries.append(Entry(paths[0], row.label, row.group))
        elif (owner.label, owner.group) == (row.label, row.group):
            repeats += 1
        else:
            raise InputError(
                f"{file}: {owner.place} and {row.place} list {paths[0]} with different labels or groups "
                f"({owner.label!r}, {row.label!r}). Keep one of the two."
            )
    if not listing.entries:
        raise InputError(
            f"{file} lists {counted(len(rows), 'image')}, such as {rows[0].path}, and none is in {root}. "
            "Name their folder with --images (in a study, `images:`)."
        )
    if repeats:
        listing.notes.append(f"Read once: {counted(repeats, 'row')} that repeat an earlier one.")
    return listing


def _image_root(file: Path, spec: DataSpec, search_parent: bool) -> Path:
    if spec.images:
        root = Path(os.path.abspath(os.path.expanduser(spec.images)))
        if not root.is_dir():
            raise InputError(f"images: {spec.images} is not a folder. Give the folder of {file.name}'s images.")
        return root
    # Benchmarks keep their labels in a folder beside the images. Elsewhere, the parent could be all of /home.
    owns_parent = search_parent or Path(spec.path).expanduser().is_dir()
    if owns_parent and len(file.parts) > 3 and not has_images(file.parent):
        return file.parent.parent
    return file.parent


class _Index:
    """Matches a listed path to files by as many of its last components as possible."""

    _EXACT = 1000

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self.by_stem: dict[str, list[str]] | None = None
        self.folder_names: set[str] = set()

    def match(self, listed: str) -> tuple[int, list[str]]:
        """How many components agree, and the files that agree in so many."""
        listed = listed.replace("\\", "/")
        for base in (self.root, os.path.dirname(self.root)):
            if os.path.isfile(path := os.path.normpath(os.path.join(base, listed))):
                return self._EXACT, [path]
        *folders, name = _parts(listed)
        by_depth: dict[int, list[str]] = defaultdict(list)
        for path in self._files().get(_stem(name), []):
            *own_folders, own_name = _parts(path)
            shared = sum(takewhile(bool, map(eq, reversed(folders), reversed(own_folders))))
            # cat/1.jpg is not dog/1.jpg if there is a folder called cat: it is missing.
            elsewhere = shared < len(folders) and folders[-shared - 1] in self.folder_names
            if not elsewhere and (own_name == name or not is_image(name)):
                by_depth[shared].append(path)
        depth = max(by_depth, default=0)
        return depth, by_depth[depth]

    def _files(self) -> dict[str, list[str]]:
        if self.by_stem is None:
            self.by_stem = defaultdict(list)
            for path in walk_images(self.root):
                *folders, name = _parts(path[len(self.root) :])
                self.by_stem[_stem(name)].append(path)
                self.folder_names.update(folders)
        return self.by_stem


def _parts(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return [part for part in parts if part not in ("", ".")] or [""]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name

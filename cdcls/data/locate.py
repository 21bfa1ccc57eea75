"""Finding the files that a label file lists, also when its paths are another machine's."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cdcls.data.names import is_of_masks, split_in
from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.data.tree import Tree, is_image, stem_of
from cdcls.errors import InputError, counted, first_few

_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")


class Listed(NamedTuple):
    path: str
    label: str
    group: str | None
    place: str  # in the label file, such as "line 7"
    split: str | None = None


def locate(rows: list[Listed], file: Path, spec: DataSpec, tree: Tree, layout: str, *, search_parent: bool) -> Listing:
    if not rows:
        raise InputError(f"{file} lists no labelled images{f' of the split {spec.split!r}' if spec.split else ''}.")
    root = _image_root(file, spec, search_parent)
    index = _Index(root)
    listing = Listing(layout, [])
    matches = [index.match(row.path) for row in rows]
    if not any(paths for _, paths in matches):
        matches = [(0, index.match_upload(row.path)) for row in rows]
        listing.notes.append(
            f"{file.name} lists uploads, such as {rows[0].path}. They are found by the names that they had before."
        )
    closest: dict[str, int] = defaultdict(int)
    for depth, paths in matches:
        for path in paths:
            closest[path] = max(closest[path], depth)

    owners: dict[str, Listed] = {}
    repeats = 0
    for row, (depth, candidates) in zip(rows, matches, strict=True):
        paths = [path for path in candidates if closest[path] == depth]  # the others are another row's file
        if not any(map(tree.admits, paths or [os.path.join(root, row.path)])):
            continue
        paths = _likeliest([path for path in paths if tree.admits(path)], row, file, root)
        if not paths:
            listing.problems.append(f"{file}, {row.place}: {row.path} is missing from {root}")
        elif len(paths) > 1:
            raise InputError(
                f"{file}, {row.place}: {row.path} could be any of {first_few(paths, 3)}. "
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
    if not listing.entries and not listing.problems:
        raise InputError(f"--include and --exclude leave none of the images of {file}, such as {rows[0].path}.")
    if not listing.entries:
        raise InputError(
            f"{file} lists {counted(len(rows), 'image')}, such as {rows[0].path}, and none is in {root}. "
            "Name their folder with --images (in a study, `images:`)."
        )
    if repeats:
        listing.notes.append(f"Read once: {counted(repeats, 'row')} that repeat an earlier one.")
    return listing


def named_images(file: Path, spec: DataSpec) -> Path:
    root = Path(os.path.abspath(os.path.expanduser(spec.images or "")))
    if not root.is_dir():
        raise InputError(f"images: {spec.images} is not a folder. Give the folder of {file.name}'s images.")
    return root


def _likeliest(paths: list[str], row: Listed, file: Path, root: Path) -> list[str]:
    """Of files with one name, those in the folder of the row's split and of its label, and not among masks."""
    if len(paths) < 2:
        return paths
    split, label = split_in(row.split or file.name), "/".join(_parts(row.label))
    folders = {path: _parts(path[len(str(root)) :])[:-1] for path in paths}
    for fits in (
        lambda names: split and split in map(split_in, names),
        lambda names: label in names,
        lambda names: not any(map(is_of_masks, names)),
    ):
        paths = [path for path in paths if fits(folders[path])] or paths
    return paths


def _image_root(file: Path, spec: DataSpec, search_parent: bool) -> Path:
    if spec.images:
        return named_images(file, spec)
    # Benchmarks keep their labels in a folder beside the images. Elsewhere, the parent could be all of /home.
    owns_parent = search_parent or Path(spec.path).expanduser().is_dir()
    if owns_parent and len(file.parts) > 3 and not Tree(file.parent).has_images(file.parent):
        return file.parent.parent
    return file.parent


class _Index:
    """Matches a listed path to files by as many of its last components as possible."""

    _EXACT = 1000

    def __init__(self, root: Path) -> None:
        self.root = str(root)

    def match(self, listed: str) -> tuple[int, list[str]]:
        """How many components agree, and the files that agree in so many."""
        listed = listed.replace("\\", "/")
        for base in (self.root, os.path.dirname(self.root)):
            if os.path.isfile(path := os.path.normpath(os.path.join(base, listed))):
                return self._EXACT, [path]
        *folders, name = _parts(listed)
        by_depth: dict[int, list[str]] = defaultdict(list)
        for path in self._by_stem.get(stem_of(name), []):
            *own_folders, own_name = _parts(path)
            shared = sum(takewhile(bool, map(eq, reversed(folders), reversed(own_folders))))
            # cat/1.jpg is not dog/1.jpg if there is a folder called cat: it is missing.
            elsewhere = shared < len(folders) and folders[-shared - 1] in self._folder_names
            if not elsewhere and (own_name == name or not is_image(name)):
                by_depth[shared].append(path)
        depth = max(by_depth, default=0)
        return depth, by_depth[depth]

    def match_upload(self, listed: str) -> list[str]:
        """The files that an uploaded image could be.

        An annotation tool lists an address, and puts eight hex digits and a dash before the name.
        """
        name = re.split(r"/|\?d=", unquote(listed))[-1].partition("?")[0]
        if listed.endswith(f"/{name}") and not _UPLOAD_PREFIX.match(name):
            return []
        return self._by_upload_name.get(_upload_name(_UPLOAD_PREFIX.sub("", name)), [])

    @cached_property
    def _paths(self) -> list[str]:
        return list(Tree(self.root).images(self.root))

    @cached_property
    def _folder_names(self) -> set[str]:
        return {name for folder in set(map(os.path.dirname, self._paths)) for name in _parts(folder[len(self.root) :])}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        return self._by(stem_of)

    @cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        return self._by(_upload_name)

    def _by(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._paths:
            paths[key(_parts(os.path.basename(path))[0])].append(path)
        return paths


def _upload_name(name: str) -> str:
    """A name as web servers store it: `my part (1).png` becomes `my_part_1.png`."""
    return re.sub(r"[^-\w.]", "", _parts(name)[0].replace(" ", "_"))


def _parts(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return [part for part in parts if part not in ("", ".")] or [""]

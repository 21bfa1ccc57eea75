"""Finding the files that a label file lists, also when its paths are another machine's."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cdcls.data.cells import encoding_notes
from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.data.tree import Tree, are_splits, choose_rows, is_image, is_of_masks, split_in, stem_of
from cdcls.errors import InputError, counted, first_few

_UPLOAD = re.compile("[0-9a-f]{8}-(.+)")  # Label Studio puts eight hex digits before an uploaded file's name
_EXACT = 1000
_BY_NUMBER = -1000  # below any match by name, so that the row 1 does not take 01.png from the row 01


class Listed(NamedTuple):
    path: str
    label: str
    group: str | None
    place: str  # in the label file, such as "line 7"
    split: str | None = None
    problem: str | None = None  # why the row cannot be used


def locate(rows: list[Listed], file: Path, spec: DataSpec, tree: Tree, layout: str, *, search_parent: bool) -> Listing:
    """The images that a label `file` names in the wanted split. Rows that name none become its problems."""
    if not rows:
        raise InputError(f"{file} lists no labelled images. Give it a row with a path and a label for each image.")
    root = _image_root(file, spec, search_parent)
    index = _Index(root)
    matches = [index.match(row.path) for row in rows]
    closest: dict[str, int] = {}
    for depth, paths in matches:
        for path in paths:
            closest[path] = max(closest.get(path, depth), depth)

    splits = [row.split or "" for row in rows]
    if not any(splits) and not split_in(file.name):
        splits = _splits_by_folder(rows, [paths for _, paths in matches], root)
    wanted, notes = choose_rows(file, splits, spec)
    listing = Listing(layout, [], notes=notes + encoding_notes(file, spec.encoding, (row.label for row in rows)))

    owners: dict[str, Listed] = {}
    repeats = 0
    for row, (depth, candidates) in compress(zip(rows, matches, strict=True), wanted):
        paths = [path for path in candidates if closest[path] == depth]  # the others are another row's file
        if not any(map(tree.admits, paths or [os.path.join(root, row.path)])):
            continue
        paths = _likeliest([path for path in paths if tree.admits(path)], row, file, root)
        place = f"{file}, {row.place}"
        if row.problem:
            listing.problems.append(f"{place}: {row.problem}")
        elif not paths:
            listing.problems.append(f"{place}: {row.path} is missing from {root}; add it, or correct the row")
        elif len(paths) > 1:
            raise InputError(
                f"{place}: {row.path} could be any of {first_few(paths, 3)}. "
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
        raise InputError(
            f"--include and --exclude leave none of the images of {file}, such as {rows[0].path}. Change the patterns."
        )
    if all(row.problem for row in compress(rows, wanted)):
        raise InputError(f"{file} lists no labelled images. {listing.problems[0]}.")
    if not listing.entries:
        raise InputError(
            f"{file} lists {counted(len(rows), 'image')}, such as {rows[0].path}, and none is in {root}. "
            "Name their folder with --images (in a study, `images:`)." + "".join(f"\n{note}" for note in listing.notes)
        )
    if repeats:
        listing.notes.append(
            f"{file.name} lists an image again in {counted(repeats, 'row')}, and each image is read once. "
            "If other images were meant, correct the rows."
        )
    return listing


def named_images(file: Path, spec: DataSpec) -> Path:
    root = Path(os.path.abspath(os.path.expanduser(spec.images or "")))
    if not root.is_dir():
        raise InputError(
            f"{spec.images} is not a folder. Give --images (in a study, `images:`) the folder of {file.name}'s images."
        )
    return root


def _splits_by_folder(rows: list[Listed], files: list[list[str]], root: Path) -> list[str]:
    """Each row's split, if most images lie in folders such as train and test. A folder of its class is not one."""

    @cache
    def split_folder(folder: str, label: str) -> str:
        names = [name for name in _parts(folder) if split_in(name) and name not in _parts(label)]
        return names[0] if names else ""

    splits = []
    for row, paths in zip(rows, files, strict=True):
        path = paths[0].removeprefix(str(root)) if len(paths) == 1 else row.path.replace("\\", "/")
        splits.append(split_folder(os.path.dirname(path), row.label))
    found = list(filter(None, splits))
    return splits if are_splits(set(found)) and 2 * len(found) > len(rows) else [""] * len(rows)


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
    """Finds the files below a folder that a listed path could mean."""

    def __init__(self, root: Path) -> None:
        self.root, self._tree = str(root), Tree(root)
        self._files_by = cache(self._group_files)

    def match(self, listed: str) -> tuple[int, list[str]]:
        """How well the best files match, and those files. Other spellings are tried only if no file is found."""
        address = _address_path(listed).replace("\\", "/")
        for spelling in dict.fromkeys([listed.replace("\\", "/"), address]):
            for base in (self.root, os.path.dirname(self.root)):
                if os.path.isfile(path := os.path.normpath(os.path.join(base, spelling))):
                    return _EXACT, [path]
            depth, paths = self._closest(spelling, stem_of)
            if paths:
                return depth, paths
        upload = _UPLOAD.fullmatch(address.rpartition("/")[2])
        if upload and (uploaded := self._files_by(_upload_name).get(_upload_name(upload[1]))):
            return 0, uploaded
        depth, paths = self._closest(address, _number)  # spreadsheets drop the zeros of 007
        return _BY_NUMBER + depth, paths

    def _closest(self, listed: str, key: Callable[[str], str]) -> tuple[int, list[str]]:
        """Of the files whose names have the same key, those that share most of the path's last folders."""
        *folders, name = _parts(listed)
        extension = os.path.splitext(name)[1] if is_image(name) else ""
        by_depth: dict[int, list[str]] = defaultdict(list)
        for path in self._files_by(key).get(key(name), []):
            shared = _common_ending(folders, _parts(path)[:-1])
            # cat/1.jpg is not dog/1.jpg if there is a folder called cat: it is missing.
            elsewhere = shared < len(folders) and folders[-shared - 1] in self._folder_names
            if path.casefold().endswith(extension) and not elsewhere:
                by_depth[shared].append(path)
        depth = max(by_depth, default=0)
        return depth, by_depth[depth]

    @cached_property
    def _folder_names(self) -> set[str]:
        folders = set(map(os.path.dirname, self._tree.images(self.root)))
        return {name for folder in folders for name in _parts(folder[len(self.root) :])}

    def _group_files(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        files = defaultdict(list)
        for path in self._tree.images(self.root):
            if found := key(_parts(os.path.basename(path))[0]):
                files[found].append(path)
        return files


def _address_path(listed: str) -> str:
    """The path in a web address, without its query and escapes. Label Studio puts a local file's path after `?d=`."""
    path, _, query = listed.partition("?")
    return unquote(query[2:].partition("&")[0] if query.startswith("d=") else path)


def _number(name: str) -> str:
    """The number that a name is, without leading zeros: 7 for `007.png` and for `7.0`. Empty for other names."""
    found = re.fullmatch(r"0*([0-9]+)(\.0)?", stem_of(name))
    return found[1] if found else ""


def _upload_name(name: str) -> str:
    """A name as web servers store it: `my part (1).png` becomes `my_part_1.png`."""
    return re.sub(r"[^-\w.]", "", _parts(name)[0].replace(" ", "_"))


def _parts(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).casefold().split("/")
    return [part for part in parts if part not in ("", ".")] or [""]


def _common_ending(ours: list[str], theirs: list[str]) -> int:
    """How many of their last items two lists share."""
    count = 0
    while count < min(len(ours), len(theirs)) and ours[-count - 1] == theirs[-count - 1]:
        count += 1
    return count

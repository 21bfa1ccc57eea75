"""Labels from where the images lie: class folders, or a pattern over their paths."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.data.tree import Tree
from cdcls.errors import InputError, counted, first_few


def walk_images(folder: str | Path) -> Iterator[str]:
    return Tree(folder).images(folder)


def read_paths(root: Path, spec: DataSpec, tree: Tree) -> Listing:
    if spec.label_pattern:
        return _read_by_pattern(root, spec.label_pattern, tree)
    return _read_class_folders(root, spec.class_depth or 1, tree)


def captured(pattern: str, path: str, tree: Tree) -> str | None:
    """The pattern's first group, in the file's name or, if the pattern has a slash, in its path."""
    found = re.search(pattern, tree.relative(path) if "/" in pattern else os.path.basename(path))
    return found[1] or None if found else None


def _read_by_pattern(root: Path, pattern: str, tree: Tree) -> Listing:
    listing, paths = Listing(f"labels in the paths below {root}", []), list(tree.images(root))
    for path in paths:
        if label := captured(pattern, path, tree):
            listing.entries.append(Entry(path, label))
        else:
            listing.problems.append(f"{path}: the label pattern does not match it; rename it, or change the pattern")
    if not listing.entries:
        raise InputError(
            f"The label pattern {pattern} matches none of the {counted(len(paths), 'image')} in {root}: "
            f"{first_few(map(tree.relative, paths), 3)}. Change it: a pattern without a slash is matched against "
            "the file's name, and one with a slash against its path."
        )
    return listing


def _read_class_folders(root: Path, depth: int, tree: Tree) -> Listing:
    listing, folders, loose = Listing(f"class folders in {root}", [], labels_from="class folders"), [root], 0
    for _ in range(depth):
        loose += sum(len(tree.contents(folder).images) for folder in folders)
        folders = [inner for folder in folders for inner in tree.folders(folder)]
    empty, others = [], []
    for folder in folders:
        label = folder.relative_to(root).as_posix()
        images = [Entry(path, label) for path in tree.images(folder)]
        listing.entries += images
        if not images:
            empty.append(label)
        else:
            others += [os.path.relpath(path, root) for contents in tree.walk(folder) for path in contents.others]
    if depth > 1 and not listing.entries:
        raise InputError(f"{root} has no images {depth} folders down. Give a smaller --class-depth.")
    if empty:
        listing.notes.append(
            f"Folders without images are not classes: {first_few(empty)}. If one should be, add its images."
        )
    if others:
        listing.notes.append(
            f"Files without an image's extension are not read: {first_few(others, 3)}. "
            "If they are images, add their extension, or convert them to PNG."
        )
    if loose:
        listing.notes.append(
            f"Left out: {counted(loose, 'image')} outside any class folder. To use one, move it into its class."
        )
    return listing

"""Walking folders of images, and reading a folder per class."""

import os
from collections.abc import Iterator
from pathlib import Path

from cdcls.data.images import IMAGE_SUFFIXES
from cdcls.data.spec import Entry, Listing
from cdcls.errors import InputError, counted, some

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """The paths of a folder's subfolders and of its files, sorted, without hidden files and system litter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _JUNK:
                    (folders if entry.is_dir() else files).append(entry.path)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
    return sorted(folders), sorted(files)


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def walk_files(folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below a folder. Links are followed, except back into a folder above."""
    real = os.path.realpath(folder)
    if real not in _above:
        folders, files = children(folder)
        yield from files
        for subfolder in folders:
            yield from walk_files(subfolder, _above | {real})


def walk_images(folder: str | Path) -> Iterator[str]:
    return filter(is_image, walk_files(folder))


def has_images(folder: str | Path) -> bool:
    return any(walk_images(folder))


def has_own_images(folder: str | Path) -> bool:
    return any(map(is_image, children(folder)[1]))


def read_class_folders(root: Path) -> Listing:
    listing = Listing(f"class folders in {root}", [])
    folders, files = children(root)
    empty, others = [], []
    for folder in folders:
        label, contents = os.path.basename(folder), list(walk_files(folder))
        images = [Entry(path, label) for path in contents if is_image(path)]
        listing.entries += images
        if not images:
            empty.append(label)
        elif len(images) < len(contents):
            others += [os.path.relpath(path, root) for path in contents if not is_image(path)]
    if empty:
        listing.notes.append(f"Folders without images are not classes: {some(empty)}.")
    if others:
        listing.notes.append(f"Files without an image's extension are not read: {some(others, 3)}.")
    if loose := sum(map(is_image, files)):
        listing.notes.append(f"Left out: {counted(loose, 'image')} outside any class folder.")
    return listing

"""Recognising which layout a path holds: a label file, or else splits, class folders, or a wrapper around those."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cdcls.data.cells import suffix_of
from cdcls.data.label_files import find_label_files, read_files, read_label_files
from cdcls.data.public_sets import builtin_folder
from cdcls.data.spec import BUILTIN_PREFIX, DataSpec, Entry, Listing, UnlabelledSpec
from cdcls.data.tree import PHOTO_WORDS, Tree, choose_split, is_of_masks, only, photo_name, split_folders, split_in
from cdcls.errors import InputError, counted, first_few
from cdcls.storage import digest

_AS_CLASSES = "To take the subfolders for the classes, use --layout folders (in a study, `layout: folders`)."
_BY_PATTERN = "--label-pattern (in a study, `label_pattern:`), such as '^([a-z]+)' for cat.1.jpg"
_CHANGE_THE_PATTERN = "Change it: a pattern sees the file's name or, if it has a slash, the file's path."
_EXAMPLES = re.compile("(example|sample|preview|thumbnail|thumb|demo|doc|figure|screenshot)s?", re.IGNORECASE)


def list_images(spec: DataSpec, *, as_source: bool) -> Listing:
    """The images and labels at the spec's path."""
    if spec.path.startswith(BUILTIN_PREFIX):
        path = builtin_folder(spec.path.removeprefix(BUILTIN_PREFIX))
    else:
        path = Path(os.path.abspath(os.path.expanduser(spec.path)))
    root = path.parent if path.is_file() else path
    tree = Tree(root, spec.include, spec.exclude)
    if isinstance(spec, UnlabelledSpec):
        listing = _read_unlabelled(path, spec, tree)
    elif path.is_dir() and spec.layout == "folders":
        listing = _read_paths(path, spec, tree)
    elif path.is_dir():
        listing = _read_folder(path, spec, tree, as_source)
    elif not path.is_file():
        raise InputError(f"{spec.path} does not exist. Give a folder of images or a label file.")
    elif spec.labels_in_paths:
        raise InputError(
            f"{spec.path} is a file, but --label-pattern and --class-depth need a folder. Give the images' folder."
        )
    else:
        listing = read_files([path], spec, tree)
    if idle := [pattern for pattern in (*spec.include, *spec.exclude) if pattern not in tree.matched]:
        listing.notes.append(
            f"These patterns match no file: {first_few(idle)}. Correct them in --include and --exclude."
        )
    if spec.group_pattern:
        _group_by_pattern(listing, spec.group_pattern, tree)
    if spec.max_per_class:
        listing.entries = _sample(listing.entries, spec.max_per_class, tree)
    return listing


def walk_images(folder: str | Path) -> Iterator[str]:
    return Tree(folder).images(folder)


def _read_unlabelled(folder: Path, spec: DataSpec, tree: Tree) -> Listing:
    """Every image below a folder. If that is a dataset with groups, the images keep those."""
    if not folder.is_dir() or not tree.has_images(folder):
        raise InputError(f"{spec.path} is no folder with images. Give the folder that holds the unlabelled ones.")
    groups: dict[str, str | None] = {}
    for split in (None, "all"):
        with suppress(InputError):
            labelled = DataSpec(path=spec.path, split=split, group_column=spec.group_column)
            groups |= {entry.path: entry.group for entry in list_images(labelled, as_source=False).entries}
    return Listing(f"images in {folder}", [Entry(path, "unlabelled", groups.get(path)) for path in tree.images(folder)])


def _read_folder(folder: Path, spec: DataSpec, tree: Tree, as_source: bool) -> Listing:
    """A label file goes first, then the subfolders, and last a table in which nothing is called a label."""
    with_images = [inner for inner in tree.folders(folder) if tree.has_images(inner)]
    places = [] if spec.labels_in_paths else [folder, *sorted(set(tree.folders(folder)) - set(with_images))]
    like_classes = sum(map(tree.has_own_images, with_images)) > 1 and not split_folders(with_images, tree)
    try:
        files = [file for place in places for file in tree.other_files(place)]
        found = find_label_files(files, spec, tree, packed=not with_images)
        if found.recognised:
            listing = read_label_files(folder, found.recognised, spec, tree, as_source)
            if like_classes and listing.labels_from == "table":
                listing.notes.append(f"Labels come from the {listing.layout}. {_AS_CLASSES}")
            return listing
    except InputError as error:
        raise InputError(f"{error} {_AS_CLASSES}" if like_classes else error) from None

    try:
        listing = _read_subfolders(folder, with_images, spec, tree, as_source)
        if found.has_unread_table and (doubtful := set(filter(split_in, {entry.label for entry in listing.entries}))):
            raise InputError(f"{folder}: {first_few(sorted(doubtful))} may be a split and not a class. {_AS_CLASSES}")
    except InputError as error:
        if found.guessed:
            return read_label_files(folder, found.guessed, spec, tree, as_source)
        raise InputError("\n".join([*found.complaints[:3], str(error)])) from None
    if not spec.labels_in_paths and listing.labels_from == "class folders":
        _refuse_contradiction(listing, found.guessed, with_images, spec, tree)
        listing.notes += [
            f"The classes are the folders' names, since no table was understood. {complaint}"
            for complaint in found.complaints[:1]
        ]
    return listing


def _read_subfolders(folder: Path, with_images: list[Path], spec: DataSpec, tree: Tree, as_source: bool) -> Listing:
    if splits := split_folders(with_images, tree):
        chosen, spec, notes = choose_split(folder, splits, spec)
        inner = only(folder, chosen)
        if len(splits) > 1 and not (tree.folders(inner) or tree.other_files(inner) or spec.label_pattern):
            raise InputError(
                f"{folder}: {first_few(path.name for path in splits)} are splits, and hold unlabelled images, such as "
                f"{os.path.basename(next(tree.images(inner)))}. Add class folders, a table, or a {_BY_PATTERN}. "
                "If they are classes after all, use --layout folders."
            )
        listing = _read_folder(inner, spec, tree, as_source)
        listing.notes += notes
        return listing

    below = with_images or tree.folders(folder)
    photos = [path for path in below if not is_of_masks(path.name)]
    if len(photos) == 1 and photos[0].name.lower() in PHOTO_WORDS and not spec.labels_in_paths:
        below = photos  # images/ beside masks/
    wraps = len(below) == 1 and not folder.resolve().is_relative_to(below[0].resolve())  # as EuroSAT/2750
    if wraps and not (spec.label_pattern and tree.has_own_images(folder)):
        return _read_folder(below[0], spec, tree, as_source)
    _check_classes(folder, with_images, spec, tree)
    listing = _read_paths(folder, spec, tree)
    examples = [path.name for path in with_images if _EXAMPLES.fullmatch(path.name)]
    if examples and not spec.labels_in_paths:
        listing.notes.append(f"The folder {examples[0]} counts as a class. If it is none, use --exclude {examples[0]}.")
    return listing


def _check_classes(folder: Path, classes: list[Path], spec: DataSpec, tree: Tree) -> None:
    names, example = first_few(path.name for path in classes), next(tree.images(folder), None)
    others = first_few(path.name for path in tree.other_files(folder))
    unread = f" No labels were found in {others}." if others else ""
    if example is None:
        admitted = " that --include and --exclude admit" if spec.include or spec.exclude else ""
        raise InputError(
            f"{folder} has no images{admitted}.{unread} Give it a subfolder per class, or a table of paths and labels."
        )
    if len(classes) < 2 and not spec.label_pattern:
        raise InputError(
            f"{folder} has images, such as {os.path.basename(example)}, but not in two or more class folders.{unread} "
            f"Give it a subfolder per class, a table of paths and labels, or a {_BY_PATTERN}."
        )
    if spec.split:
        raise InputError(f"{folder} has no {spec.split!r} split, only the folders {names}. Leave the split out.")
    nested = [path.name for path in classes if _could_be_a_dataset(path, tree)]
    only_masks = len(nested) == 1 and is_of_masks(nested[0])  # as ground_truth/cat beside cat
    if nested and not only_masks and not spec.labels_in_paths:
        raise InputError(
            f"{folder}: the images of {first_few(nested)} lie in further folders, so {names} may be datasets or "
            "classes. If one is the dataset, give its path. If they are the classes, use --class-depth 1. If the "
            "folders in them are, use --class-depth 2 (in a study, `class_depth:`)."
        )


def _could_be_a_dataset(folder: Path, tree: Tree) -> bool:
    """Whether a folder has at most a stray image itself, and branches into several folders that are not of masks."""
    if len(tree.contents(folder).images) > 1:
        return False
    levels = (map(os.path.basename, contents.folders) for contents in tree.walk(folder))
    return any(sum(not is_of_masks(name) for name in names) > 1 for names in levels)


def _refuse_contradiction(
    listing: Listing, beside: list[Path], classes: list[Path], spec: DataSpec, tree: Tree
) -> None:
    """Refuse class folders whose images get several labels from a table beside them, or inside the first few."""
    inside = [file for folder in classes[:10] for file in tree.other_files(folder)]
    tables = beside + [file for file in inside if suffix_of(file) in (".csv", ".tsv", ".xlsx", ".jsonl")][:10]
    folder_of = {entry.path: entry.label for entry in listing.entries}
    for table in tables:
        labels = defaultdict(set)
        with suppress(InputError):  # then it holds no labels
            for entry in read_files([table], spec.model_copy(update={"split": None}), tree).entries:
                if entry.path in folder_of:
                    labels[folder_of[entry.path]].add(entry.label)
        if mixed := [name for name in labels if len(labels[name]) > 1]:
            raise InputError(
                f"The classes could be the folders, but {table} divides the images of {mixed[0]} into "
                f"{first_few(map(repr, sorted(labels[mixed[0]])))}. If those are the labels, give that file's path. If "
                "the folders are, use --class-depth 1 (in a study, `class_depth: 1`)."
            )


def _group_by_pattern(listing: Listing, pattern: str, tree: Tree) -> None:
    groups = [_captured(pattern, entry.order or entry.path, tree) for entry in listing.entries]
    if not any(groups):
        names = first_few((tree.relative(entry.path) for entry in listing.entries), 3)
        raise InputError(f"The group pattern {pattern} matches none of {names}. {_CHANGE_THE_PATTERN}")
    if alone := groups.count(None):
        listing.notes.append(
            f"The group pattern does not match {alone:,} of the images, which have no group. "
            "If they belong to one, change --group-pattern."
        )
    listing.entries = [entry._replace(group=group) for entry, group in zip(listing.entries, groups, strict=True)]


def _sample(entries: list[Entry], most: int, tree: Tree) -> list[Entry]:
    """Up to `most` images a class, in the order of their names' hashes. A mask follows its photo, which betrays it."""

    def rank(entry: Entry) -> tuple[str, bool, str]:
        return digest(photo_name(entry.order or entry.path)), is_of_masks(tree.relative(entry.path)), entry.path

    by_class = defaultdict(list)
    for entry in sorted(entries, key=rank):
        by_class[entry.label].append(entry)
    return [entry for members in by_class.values() for entry in members[:most]]


def _read_paths(root: Path, spec: DataSpec, tree: Tree) -> Listing:
    if spec.label_pattern:
        return _read_by_pattern(root, spec.label_pattern, tree)
    return _read_class_folders(root, spec.class_depth or 1, tree)


def _captured(pattern: str, path: str, tree: Tree) -> str | None:
    """The pattern's first group, in the file's name or, if the pattern has a slash, in its path."""
    found = re.search(pattern, tree.relative(path) if "/" in pattern else os.path.basename(path))
    return found[1] or None if found else None


def _read_by_pattern(root: Path, pattern: str, tree: Tree) -> Listing:
    listing, paths = Listing(f"labels in the paths below {root}", []), list(tree.images(root))
    for path in paths:
        if label := _captured(pattern, path, tree):
            listing.entries.append(Entry(path, label))
        else:
            listing.problems.append(f"{path}: the label pattern does not match it; rename it, or change the pattern")
    if not listing.entries:
        names = first_few(map(tree.relative, paths), 3)
        raise InputError(f"The label pattern {pattern} matches none of {names} in {root}. {_CHANGE_THE_PATTERN}")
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

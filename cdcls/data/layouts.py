"""Recognising which layout a path holds."""

import os
import re
from pathlib import Path

from cdcls.data.builtin import builtin_folder
from cdcls.data.cells import TABLE_SUFFIXES, suffix_of
from cdcls.data.file_lists import is_file_list, read_file_list
from cdcls.data.folders import children, has_images, has_own_images, read_class_folders
from cdcls.data.packed import PICKLE_SUFFIXES, read_parquet, read_pickle
from cdcls.data.spec import BUILTIN_PREFIX, DataSpec, Listing
from cdcls.data.tables import NoHeader, open_table, read_table
from cdcls.errors import InputError, some

_SPLIT_OF = {
    **dict.fromkeys(["train", "training", "base"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing", "novel"], "test"),
}


def list_images(spec: DataSpec, *, as_source: bool) -> Listing:
    if spec.path.startswith(BUILTIN_PREFIX):
        return read_class_folders(builtin_folder(spec.path.removeprefix(BUILTIN_PREFIX)))
    path = Path(os.path.abspath(os.path.expanduser(spec.path)))
    if path.is_file():
        return _read_files([path], spec)
    if not path.is_dir():
        raise InputError(f"{spec.path} does not exist. Give a folder of images or a label file.")
    return read_class_folders(path) if spec.layout == "folders" else _read_folder(path, spec, as_source)


def _read_folder(folder: Path, spec: DataSpec, as_source: bool) -> Listing:
    subfolders = [Path(path) for path in children(folder)[0]]
    with_images = [subfolder for subfolder in subfolders if has_images(subfolder)]
    like_classes = sum(map(has_own_images, with_images)) > 1
    way_out = " To take the subfolders for the classes, use --layout folders (in a study, `layout: folders`)."
    try:
        imageless = sorted(set(subfolders) - set(with_images))
        label_files, headerless = _label_files([folder, *imageless], spec, packed=not with_images)
        if label_files:
            # The authors' lists keep a target's images in novel.json.
            default = "test" if suffix_of(label_files[0]) == ".json" and not as_source else "train"
            chosen, spec, notes = _choose_split(folder, label_files, spec, default)
            listing = _read_files(chosen, spec)
            unexpected = like_classes and listing.layout.startswith("table")
            listing.notes += notes + [f"Labels come from {chosen[0].name}.{way_out}"] * unexpected
            return listing
    except InputError as error:
        raise InputError(f"{error}{way_out * like_classes}") from None

    if splits := _split_folders(with_images):
        chosen, spec, notes = _choose_split(folder, splits, spec, "train")
        listing = _read_folder(_only(folder, chosen), spec, as_source)
        listing.notes += notes
        return listing
    if len(with_images) > 1:
        _check_class_folders(folder, with_images, spec)
        listing = read_class_folders(folder)
        listing.notes += [f"Classes are the folders' names. {error}" for error in headerless[:1]]
        return listing
    inner = with_images or subfolders
    if len(inner) == 1 and not folder.resolve().is_relative_to(inner[0].resolve()):  # a wrapper, as EuroSAT/2750
        try:
            return _read_folder(inner[0], spec, as_source)
        except InputError as error:
            raise (headerless[0] if headerless else error) from None
    if headerless:
        raise headerless[0]
    found = "images, but not in two or more class folders" if has_images(folder) else "no images"
    raise InputError(f"{folder} has {found}. Give it a subfolder per class, or a table of paths and labels.")


def _label_files(folders: list[Path], spec: DataSpec, *, packed: bool) -> tuple[list[Path], list[NoHeader]]:
    """The label files of the most specific kind present, and the complaints about tables that are none."""
    files = [Path(path) for folder in folders for path in children(folder)[1]]
    tables: dict[str, list[Path]] = {}
    headerless = []
    for file in files:
        if suffix_of(file) in TABLE_SUFFIXES:
            try:
                tables.setdefault(open_table(file, spec).kind, []).append(file)
            except NoHeader as error:
                headerless += [error] if suffix_of(file) != ".txt" else []
    kinds = [
        [file for file in files if suffix_of(file) == ".json" and is_file_list(file)],
        tables.get("ChestX", [])[-1:],  # the 2017 and 2020 files have the same findings
        tables.get("one-hot"),
        tables.get("HAM10000"),
        tables.get("table"),
        [file for file in files if packed and file.suffix.lower() == ".parquet"],
        [file for file in files if packed and file.suffix.lower() in PICKLE_SUFFIXES],
    ]
    return next(filter(None, kinds), []), headerless


def _split_folders(folders: list[Path]) -> list[Path]:
    """The folders that are splits. One that is called `train` and is full of trains is a class."""
    named = [folder for folder in folders if folder.name.lower() in _SPLIT_OF]
    return named if any(not has_own_images(folder) for folder in named) and 2 * len(named) >= len(folders) else []


def _choose_split(
    folder: Path, paths: list[Path], spec: DataSpec, default: str
) -> tuple[list[Path], DataSpec, list[str]]:
    """The paths of the wanted split, the spec with that wish fulfilled, and a note if the choice was ours."""
    by_split: dict[str | None, list[Path]] = {}
    for path in paths:
        words = re.split(r"[^a-z]+", path.name.lower())
        split = next((_SPLIT_OF[word] for word in reversed(words) if word in _SPLIT_OF), None)
        by_split.setdefault(split, []).append(path)
    if list(by_split) == [None] or (len(by_split) == 1 and not spec.split):
        return paths, spec, []
    wanted = _SPLIT_OF.get(spec.split.lower(), spec.split) if spec.split else default
    chosen = by_split.get(wanted) or [path for path in paths if path.name.partition(".")[0] == wanted]
    if not chosen:
        raise InputError(
            f"{folder} has no {wanted!r} split, but {some(path.name for path in paths)}. "
            "Name one with --split (in a study, `split:`), or give its path."
        )
    others = some(path.name for path in paths if path not in chosen)
    note = f"Reading {chosen[0].name}, not {others}. Name another split with --split or `split:`."
    return chosen, spec.model_copy(update={"split": None}), [] if spec.split else [note]


def _check_class_folders(folder: Path, classes: list[Path], spec: DataSpec) -> None:
    names = some(path.name for path in classes)
    if spec.split:
        raise InputError(f"{folder} has no {spec.split!r} split, only the folders {names}. Leave the split out.")
    if all(path.name.lower() in _SPLIT_OF for path in classes):
        raise InputError(f"{folder}: {names} hold images without labels. Add class folders or a table.")
    if not any(map(has_own_images, classes)) and any(len(children(path)[0]) > 1 for path in classes):
        raise InputError(
            f"{folder}: {names} hold only further folders, so they may be datasets or classes. Give the path "
            "of one dataset, or, if they are classes, use --layout folders (in a study, `layout: folders`)."
        )


def _only(folder: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(f"{folder}: {some(path.name for path in paths)} could each be meant. Give one's path.")
    return paths[0]


def _read_files(files: list[Path], spec: DataSpec) -> Listing:
    suffix = suffix_of(files[0])
    file = files[0] if suffix == ".parquet" else _only(files[0].parent, files)
    if suffix in TABLE_SUFFIXES:
        return read_table(file, spec)
    if spec.split:
        raise InputError(f"{file} is not divided into splits. Leave out the split {spec.split!r}.")
    if suffix == ".parquet":
        return read_parquet(files, spec)
    if suffix == ".json":
        return read_file_list(file, spec)
    if suffix in PICKLE_SUFFIXES:
        return read_pickle(file)
    raise InputError(
        f"{file} is not a dataset. Give a folder (unpack an archive first), or a .csv, .tsv, .xlsx, .json, "
        ".parquet or .pkl file."
    )

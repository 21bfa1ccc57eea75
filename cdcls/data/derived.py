"""Finding images that were made from other images of the dataset: masks, and augmented copies."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from typing import TypeAlias

from cdcls.data.name_heuristics import MASK_WORDS, PHOTO_WORDS, words
from cdcls.data.scan import Scan
from cdcls.data.spec import Entry
from cdcls.data.tree import stem_of

ScannedImage: TypeAlias = tuple[Entry, Scan]

_ROLES = MASK_WORDS | PHOTO_WORDS
_CHANGE = (
    r"(?:aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped|lr|tb|ud|[hv])?|mirror(?:ed)?|rot(?:ated?|ation)?|\d+deg|copy"
    r"|blur(?:red)?|nois[ey]|bright(?:ness)?|contrast|crop(?:ped)?|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?)(?![a-z])"
)
_MARK_OF_A_COPY = re.compile(rf"\.rf\.[0-9a-f]+$|[\W_]{_CHANGE}.*|^{_CHANGE}(?:[\W_]?\d+(?=[\W_].))?[\W_]+")


def vocabulary(paths: Iterable[str]) -> set[str]:
    """All the words in some paths. Most datasets have none that suggests a mask or a copy, and need no closer look."""
    folders, names = set(), []
    for path in paths:
        folder, _, name = path.rpartition(os.sep)
        folders.add(folder)
        names.append(name)
    return set(re.findall("[a-z]+", " ".join([*folders, *names]).casefold()))


def may_have_copies(vocabulary: set[str]) -> bool:
    return bool(vocabulary & {"rf", "deg"}) or any(map(re.compile(_CHANGE).match, vocabulary))


def find_masks(rows: list[ScannedImage], vocabulary: set[str]) -> set[str]:
    """The paths of the masks. Two signs make one: being called so, repeating a photo's name, being flat.

    A word that could be the class, as with faces in masks, does not count alone. Masks that are not called so must be
    the rule in the dataset.
    """
    partly_flat = len(rows) / 4 <= sum(scan.flat for _, scan in rows) < len(rows)
    if not partly_flat and MASK_WORDS.isdisjoint(vocabulary):
        return set()
    shared = os.path.commonpath([entry.path for entry, _ in rows])
    marks = [MASK_WORDS.intersection(words(entry.path[len(shared) :])) for entry, _ in rows]
    if not any(marks) and not partly_flat:
        return set()
    names = [tuple(word for word in words(stem_of(entry.path)) if word not in _ROLES) for entry, _ in rows]
    photos: dict[tuple[str | None, tuple[str, ...]], int] = {}  # the likeliest of a name: in a class, and in any
    for row in sorted(range(len(rows)), key=lambda row: (len(marks[row]), rows[row][1].flat)):
        photos.setdefault((rows[row][0].label, names[row]), row)
        photos.setdefault((None, names[row]), row)
    photographed = {entry.label for (entry, scan), own in zip(rows, marks, strict=True) if not own and not scan.flat}

    called, shaped = set(), set()
    for (entry, scan), name, own_marks in zip(rows, names, marks, strict=True):
        if own_marks and scan.flat and entry.label in photographed:
            called.add(entry.path)
        beginnings = [name, *filter(None, [name[:-1], name[:-2]])] if own_marks or scan.flat else []
        for other in (photos[key] for key in product([entry.label, None], beginnings) if key in photos):
            (photo, seen), mark = rows[other], own_marks - marks[other]
            flatter, classmate = scan.flat and not seen.flat, entry.label == photo.label
            if mark and (flatter or (classmate and mark - set(words(entry.label)))):
                called.add(entry.path)
            elif flatter and classmate and (scan.width, scan.height) == (seen.width, seen.height):
                shaped.add(entry.path)
    return called | shaped if 4 * len(shaped - called) >= len(rows) else called


def find_augmented_copies(entries: list[Entry]) -> dict[str, str]:
    """Path → the photo that it shares with others of its class, by what augmenting tools add to a name."""
    families: dict[tuple[str, str], list[str]] = defaultdict(list)
    marked, sure = set(), set()
    for entry in entries:
        stem = stem_of(entry.path).casefold()
        photo = _MARK_OF_A_COPY.sub("", stem).rstrip(" -_.")
        families[entry.label, photo].append(entry.path)
        folder = os.path.basename(os.path.dirname(entry.path))
        if photo != stem or (folder != entry.label and re.match(_CHANGE, folder.casefold())):
            marked.add((entry.label, photo))
        if photo == stem or ".rf." in stem:
            sure.add((entry.label, photo))
    sizes = Counter(entry.label for entry in entries)
    photos: dict[str, str] = {}
    for (label, photo), paths in families.items():
        # Without the photo itself, leaf_rot_1 and leaf_rot_2 may be just a way of naming a class's images.
        likely = (label, photo) in sure or (re.search(r"\d", photo) and 2 * len(paths) <= sizes[label])
        if (label, photo) in marked and len(paths) > 1 and likely:
            photos |= dict.fromkeys(paths, f"{label}/{photo}")
    return photos


def is_called_augmented(path: str) -> bool:
    return bool(re.search(r"(?<![a-z])aug(mented)?(?![a-z])[^/]*$", path.lower()))

"""From a dataset's listed files to its images: without unreadable ones and masks, grouped and on one grey scale."""

import os
import re
from collections import Counter, defaultdict
from itertools import product
from typing import TypeAlias

from cdcls.data.layouts import list_images
from cdcls.data.scale import Levels, Scale, plain_kind
from cdcls.data.scan import Scan, scan_files
from cdcls.data.spec import DataSpec, Entry, Listing
from cdcls.data.tree import MASK_WORDS, photo_name, stem_of, words
from cdcls.errors import counted

ScannedImage: TypeAlias = tuple[Entry, Scan]

_CHANGE = (
    r"(?:aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped|lr|tb|ud|[hv])?|mirror(?:ed)?|rot(?:ated?|ation)?|\d+deg|copy"
    r"|blur(?:red)?|nois[ey]|bright(?:ness)?|contrast|crop(?:ped)?|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?)(?![a-z])"
)
_MARK_OF_A_COPY = re.compile(rf"\.rf\.[0-9a-f]+$|[\W_]{_CHANGE}.*|^{_CHANGE}(?:[\W_]?\d+(?=[\W_].))?[\W_]+")
_CALLED_AUGMENTED = re.compile(r"(?<![a-z])aug(mented)?(?![a-z])[^/]*$", re.IGNORECASE)


def usable_images(spec: DataSpec, *, as_source: bool) -> tuple[Listing, list[ScannedImage], Scale]:
    listing = list_images(spec, as_source=as_source)
    scans = scan_files([entry.path for entry in listing.entries], spec.path)
    scanned = list(zip(listing.entries, scans, strict=True))
    listing.problems += [f"{entry.path}: {scan.problem}" for entry, scan in scanned if scan.problem]
    rows = [(entry, scan) for entry, scan in scanned if not scan.problem]

    # Most datasets have no word in their paths that suggests a mask or a copy, and need no closer look.
    vocabulary = set(re.findall("[a-z]+", " ".join(entry.path for entry, _ in rows).casefold()))
    if not spec.keep_masks and (masks := _find_masks(rows, vocabulary)):
        rows = [(entry, scan) for entry, scan in rows if entry.path not in masks]
        listing.notes.append(
            f"Left out {counted(len(masks), 'mask')} of other images, such as {min(masks)}. "
            "If they are not masks, use --keep-masks (in a study, `keep_masks: true`)."
        )
    if spec.group_column != "none" and not any(entry.group for entry, _ in rows):
        if len({scan.patient for _, scan in rows} - {None}) > 1:  # anonymisers give all DICOM files the same id
            rows = [(entry._replace(group=scan.patient), scan) for entry, scan in rows]
        elif vocabulary & {"rf", "deg"} or any(re.match(_CHANGE, word) for word in vocabulary):
            rows = _with_copies_grouped(rows, listing.notes)

    levels = deep_levels(rows)
    if spec.grey_range:
        scale = Scale(spans={plain_kind(each.kind): spec.grey_range for each in levels}, fixed=bool(levels))
    else:
        scale = Scale.of(levels)
        listing.notes += _black_image_notes(rows, scale)
    return listing, rows, scale


def deep_levels(rows: list[ScannedImage]) -> list[Levels]:
    """The range of each image that has more than eight bits."""
    return [Levels(*scan.levels) for _, scan in rows if scan.levels]


def _black_image_notes(rows: list[ScannedImage], scale: Scale) -> list[str]:
    """A note if the scale leaves many images nearly black, as one 16-bit PNG does to 12-bit ones."""
    deep = [(entry.path, Levels(*scan.levels)) for entry, scan in rows if scan.levels]
    black = []
    for path, levels in deep:
        span = scale.span_of(levels.kind)
        if span and levels.high - span[0] <= (span[1] - span[0]) / 16:
            black.append((path, levels))
    if 10 * len(black) <= len(deep):
        return []
    path, levels = max(black, key=lambda image: image[1].high)
    brightest, its_levels = max(deep, key=lambda image: image[1].high)
    return [
        f"All images are scaled to 8 bits alike, which leaves {counted(len(black), 'image')} nearly black: the "
        f"brightest pixel is {levels.high:g} in {path}, but {its_levels.high:g} in {brightest}. If the files differ "
        "in bit depth, save them all at the same depth. Or set black and white with --grey-range LOW HIGH (in a "
        "study, `grey_range:`)."
    ]


def _find_masks(rows: list[ScannedImage], vocabulary: set[str]) -> set[str]:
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
    names = [photo_name(entry.path) for entry, _ in rows]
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


def _with_copies_grouped(rows: list[ScannedImage], notes: list[str]) -> list[ScannedImage]:
    if photos := _find_augmented_copies([entry for entry, _ in rows]):
        notes.append(
            f"By their names, {counted(len(photos), 'image')}, such as {os.path.basename(min(photos))}, are augmented "
            f"copies of {counted(len(set(photos.values())), 'photo')}. Each photo's copies form a group, and stay on "
            "the same side of every split. If they are not copies, use --group-column none (in a study, "
            "`group_column: none`)."
        )
    if strays := [entry.path for entry, _ in rows if entry.path not in photos and _CALLED_AUGMENTED.search(entry.path)]:
        notes.append(
            f"The names of {counted(len(strays), 'image')}, such as {os.path.basename(strays[0])}, suggest augmented "
            "copies, but not of which photo. Copies on both sides of a split make a score too high. Leave them out "
            "with --exclude, or take the photo from the name with --group-pattern."
        )
    return [(entry._replace(group=photos.get(entry.path)), scan) for entry, scan in rows]


def _find_augmented_copies(entries: list[Entry]) -> dict[str, str]:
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

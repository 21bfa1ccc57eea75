"""From a dataset's listed files to its images: without unreadable ones and masks, grouped and on one grey scale."""

import os
from typing import NamedTuple

from cdcls.data import format2
from cdcls.data.derived import (
    ScannedImage,
    find_augmented_copies,
    find_masks,
    is_called_augmented,
    may_have_copies,
    vocabulary,
)
from cdcls.data.layouts import list_images
from cdcls.data.scale import Levels, Scale, plain_kind
from cdcls.data.scan import scan_files
from cdcls.data.spec import DataSpec, Listing
from cdcls.errors import counted


class UsableImages(NamedTuple):
    listing: Listing
    rows: list[ScannedImage]
    scale: Scale


def usable_images(spec: DataSpec, *, as_source: bool) -> UsableImages:
    listing = list_images(spec, as_source=as_source)
    rows = readable_rows(listing, spec)
    words = vocabulary(entry.path for entry, _ in rows)
    if not spec.keep_masks:
        rows = _without_masks(rows, words, listing.notes)
    if spec.group_column != "none" and may_have_copies(words) and not any(entry.group for entry, _ in rows):
        rows = _with_copies_grouped(rows, listing.notes)
    levels = deep_levels(rows) if spec.uses_format3_rules else format2.measured_levels(rows)
    scale = given_scale(levels, spec)
    if scale is None:
        scale = Scale.of(levels)
        listing.notes += _black_image_notes(rows, scale)
    return UsableImages(listing, rows, scale)


def readable_rows(listing: Listing, spec: DataSpec) -> list[ScannedImage]:
    """The images that can be decoded. The others are added to the listing's problems."""
    rows, scans = [], scan_files([entry.path for entry in listing.entries], spec.path)
    for entry, scan in zip(listing.entries, scans, strict=True):
        if scan.problem:
            listing.problems.append(f"{entry.path}: {scan.problem}")
        else:
            rows.append((entry, scan))
    return rows


def deep_levels(rows: list[ScannedImage]) -> list[Levels]:
    """The range of each image that has more than eight bits."""
    return [Levels(*scan.levels) for _, scan in rows if scan.levels]


def given_scale(levels: list[Levels], spec: DataSpec) -> Scale | None:
    """The scale that `grey_range` sets."""
    if spec.grey_range is None:
        return None
    spans = {plain_kind(each.kind): spec.grey_range for each in levels}
    return Scale(spans=spans, fixed=bool(spans))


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


def _without_masks(rows: list[ScannedImage], words: set[str], notes: list[str]) -> list[ScannedImage]:
    masks = find_masks(rows, words)
    if not masks:
        return rows
    notes.append(
        f"Left out {counted(len(masks), 'mask')} of other images, such as {min(masks)}. "
        "If they are not masks, use --keep-masks (in a study, `keep_masks: true`)."
    )
    return [(entry, scan) for entry, scan in rows if entry.path not in masks]


def _with_copies_grouped(rows: list[ScannedImage], notes: list[str]) -> list[ScannedImage]:
    if photos := find_augmented_copies([entry for entry, _ in rows]):
        notes.append(
            f"By their names, {counted(len(photos), 'image')}, such as {os.path.basename(min(photos))}, are augmented "
            f"copies of {counted(len(set(photos.values())), 'photo')}. Each photo's copies form a group, and stay on "
            "the same side of every split. If they are not copies, use --group-column none (in a study, "
            "`group_column: none`)."
        )
    if strays := [entry.path for entry, _ in rows if entry.path not in photos and is_called_augmented(entry.path)]:
        notes.append(
            f"The names of {counted(len(strays), 'image')}, such as {os.path.basename(strays[0])}, suggest augmented "
            "copies, but not of which photo. Copies on both sides of a split make a score too high. Leave them out "
            "with --exclude, or take the photo from the name with --group-pattern."
        )
    return [(entry._replace(group=photos.get(entry.path)), scan) for entry, scan in rows]

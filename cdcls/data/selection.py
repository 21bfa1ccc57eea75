"""Which of a dataset's listed images are used: those that can be decoded and are no masks."""

import os
from typing import NamedTuple

from cdcls.data.derived import Row, find_copies, find_masks, is_called_augmented
from cdcls.data.layouts import list_images
from cdcls.data.scale import Levels, Scale
from cdcls.data.scan import scan_files
from cdcls.data.spec import DataSpec, Listing
from cdcls.errors import counted


class Selection(NamedTuple):
    listing: Listing
    rows: list[Row]
    scale: Scale


def select_images(spec: DataSpec, *, as_source: bool) -> Selection:
    listing = list_images(spec, as_source=as_source)
    rows = readable_rows(listing, spec)
    if not spec.keep_masks:
        rows = _without_masks(rows, listing.notes)
    if spec.group_column != "none" and not any(entry.group for entry, _ in rows):
        rows = _with_copies_grouped(rows, listing.notes)
    return Selection(listing, rows, given_scale(rows, spec) or Scale.of(deep_levels(rows)))


def readable_rows(listing: Listing, spec: DataSpec) -> list[Row]:
    """The images that can be decoded. The others are added to the listing's problems."""
    rows, scans = [], scan_files([entry.path for entry in listing.entries], spec.path)
    for entry, scan in zip(listing.entries, scans, strict=True):
        if scan.problem:
            listing.problems.append(f"{entry.path}: {scan.problem}")
        else:
            rows.append((entry, scan))
    return rows


def deep_levels(rows: list[Row]) -> list[Levels]:
    """The range of each image that has more than eight bits."""
    return [Levels(*scan.levels) for _, scan in rows if scan.levels]


def given_scale(rows: list[Row], spec: DataSpec) -> Scale | None:
    """The scale that `grey_range` sets."""
    if spec.grey_range is None:
        return None
    spans = {levels.kind: spec.grey_range for levels in deep_levels(rows)}
    return Scale(spans=spans, fixed=bool(spans))


def _without_masks(rows: list[Row], notes: list[str]) -> list[Row]:
    if masks := find_masks(rows):
        notes.append(
            f"Left out {counted(len(masks), 'mask')} of other images, such as {min(masks)}. "
            "If they are no masks, use --keep-masks (in a study, `keep_masks: true`)."
        )
    return [(entry, scan) for entry, scan in rows if entry.path not in masks]


def _with_copies_grouped(rows: list[Row], notes: list[str]) -> list[Row]:
    if photos := find_copies([entry for entry, _ in rows]):
        notes.append(
            f"By their names, {counted(len(photos), 'image')} are augmented copies of {len(set(photos.values())):,}, "
            f"such as {os.path.basename(min(photos))}. Each photo's copies form a group, which no split cuts. "
            "If they are no copies, use --group-column none (in a study, `group_column: none`)."
        )
    if strays := [entry.path for entry, _ in rows if entry.path not in photos and is_called_augmented(entry.path)]:
        notes.append(
            f"The names of {counted(len(strays), 'image')}, such as {os.path.basename(strays[0])}, suggest augmented "
            "copies, but not of which photo. Copies on both sides of a split flatter a score: use --exclude or "
            "--group-pattern."
        )
    return [(entry._replace(group=photos.get(entry.path)), scan) for entry, scan in rows]

"""A checked dataset, in an order that depends on neither its layout nor its place on disk."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cdcls.data.images import SIXTEEN_BIT_RULE
from cdcls.data.layouts import list_images
from cdcls.data.scan import Scan, scan_files
from cdcls.data.spec import DataSpec, Entry
from cdcls.digests import digest
from cdcls.errors import InputError, counted, some


@dataclass(eq=False)
class Dataset:
    """Images sorted by class, then by file name."""

    spec: DataSpec
    layout: str
    paths: list[str]
    classes: list[str]
    labels: np.ndarray  # (N,) index into classes
    groups: list[str | None]
    digests: list[str]
    sizes: np.ndarray  # (N, 2) width and height
    problems: list[str] = field(default_factory=list)  # one per image that was left out
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def units(self) -> np.ndarray:
        """(N,) ids that join the images of a group, and byte-identical images. A split never cuts a unit."""
        first: dict[tuple[str, str], int] = {}
        edges = [
            (row, first.setdefault((kind, key), row))
            for kind, keys in (("digest", self.digests), ("group", self.groups))
            for row, key in enumerate(keys)
            if key is not None
        ]
        graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(len(self), len(self)))
        return connected_components(graph, directed=False)[1]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same images, classes and groups, wherever they lie."""
        return digest([self.digests, self.labels.tolist(), self.units.tolist()])

    @property
    def group_count(self) -> int | None:
        return len(set(self.groups) - {None}) or None

    def remarks(self) -> list[str]:
        skipped = f"Skipped {counted(len(self.problems), 'image')} that cannot be used: {some(self.problems, 2, '; ')}"
        return self.notes + [skipped] * bool(self.problems)

    def class_counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))


def open_dataset(spec: DataSpec, *, as_source: bool = False) -> Dataset:
    """A dataset that is ready for use: any image that cannot be used is an error, unless the spec skips it."""
    dataset = inspect_dataset(spec, as_source=as_source)
    if dataset.problems and not spec.skip_unreadable:
        listed = some(dataset.problems, 10, "\n  ")
        raise InputError(
            f"{spec.path}: {counted(len(dataset.problems), 'image')} cannot be used:\n  {listed}\n"
            "Mend them, or leave them out with --skip-unreadable (in a study, `skip_unreadable: true`)."
        )
    if len(dataset.classes) < 2:
        raise InputError(
            f"{spec.path} has usable images of {counted(len(dataset.classes), 'class')}, and two are needed. "
            "Give a folder that has a subfolder per class, or a table of paths and labels."
        )
    return dataset


def inspect_dataset(spec: DataSpec, *, as_source: bool = False) -> Dataset:
    """The usable images, with the others named in `problems`."""
    listing = list_images(spec, as_source=as_source)
    scans = scan_files([entry.path for entry in listing.entries], spec.path)
    rows: list[tuple[Entry, Scan]] = []
    for entry, scan in zip(listing.entries, scans, strict=True):
        if scan.problem:
            listing.problems.append(f"{entry.path}: {scan.problem}")
        else:
            rows.append((entry, scan))

    names = {label: unicodedata.normalize("NFC", label) for label in {entry.label for entry, _ in rows}}
    classes = _sorted_classes(set(names.values()))
    position = {name: index for index, name in enumerate(classes)}
    label_of = {label: position[name] for label, name in names.items()}
    rows.sort(key=lambda row: (label_of[row[0].label], _order(row[0]), row[0].path))
    return Dataset(
        spec=spec,
        layout=listing.layout,
        paths=[entry.path for entry, _ in rows],
        classes=classes,
        labels=np.array([label_of[entry.label] for entry, _ in rows], dtype=np.int64),
        groups=[entry.group for entry, _ in rows],
        digests=[scan.digest for _, scan in rows],
        sizes=np.array([(scan.width, scan.height) for _, scan in rows], dtype=np.int64).reshape(-1, 2),
        problems=sorted(listing.problems),
        notes=listing.notes + _case_notes(classes) + _depth_notes(scan for _, scan in rows),
    )


def _order(entry: Entry) -> str:
    return unicodedata.normalize("NFC", entry.order or os.path.basename(entry.path))


def _sorted_classes(names: set[str]) -> list[str]:
    if all(name.isdecimal() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def _case_notes(classes: list[str]) -> list[str]:
    spellings = Counter(name.casefold() for name in classes)
    twins = [repr(name) for name in classes if spellings[name.casefold()] > 1]
    return [f"These labels differ only in case, and count as separate classes: {some(twins)}."] if twins else []


def _depth_notes(scans: Iterable[Scan]) -> list[str]:
    depths = Counter(scan.bits for scan in scans if scan.bits)
    found = ", ".join(f"{count:,} from {bits} bits" for bits, count in sorted(depths.items()))
    return [f"16-bit grey is {SIXTEEN_BIT_RULE}: {found}."] if depths else []

"""A checked dataset, in an order that depends on neither its layout nor its place on disk."""

import logging
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cdcls.data import format1
from cdcls.data.scale import Kind, Scale, Span
from cdcls.data.selection import deep_levels, select_images
from cdcls.data.spec import DataSpec, Entry
from cdcls.digests import digest
from cdcls.errors import InputError, counted, first_few

log = logging.getLogger(__name__)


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
    scale: Scale = field(default_factory=Scale)
    deep: Counter[Kind] = field(default_factory=Counter)  # how many images have more than eight bits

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
        """A hash of the images, classes, groups and scale. It does not depend on where the files lie."""
        return digest([self.digests, self.labels.tolist(), self.units.tolist(), *self.spans])

    @property
    def spans(self) -> list[tuple[Kind, Span]]:
        """As much of the scale as bears on these images."""
        return sorted(item for item in self.scale.spans.items() if item[0] in self.deep)

    def for_model(self, scale: Scale) -> "Dataset":
        """The dataset with a model's pixel scale, where that suits the images."""
        dataset = replace(self, scale=self.scale.following(scale))
        if dataset.spans != self.spans:
            log.warning("%s: the model's own scale is used instead: %s.", self.spec.path, dataset.scale)
        return dataset

    def enlargement(self, image_size: int) -> list[str]:
        """A note if most images are smaller than a model's input."""
        small = self.sizes[self.sizes.max(axis=1) < image_size]
        if 2 * len(small) <= len(self):
            return []
        which = f"All {len(self):,}" if len(small) == len(self) else f"{len(small):,} of the {len(self):,}"
        size = "{} × {}".format(*small.max(axis=0))
        if len(np.unique(small, axis=0)) > 1:
            size = f"at most {size}"
        return [f"{which} images are {size}, and are enlarged to an input of {image_size} px, which adds no detail."]

    @property
    def group_count(self) -> int | None:
        return len(set(self.groups) - {None}) or None

    def remarks(self) -> list[str]:
        """The notes, and one on the images that were skipped."""
        if not self.problems:
            return self.notes
        examples = first_few(self.problems, 2, "; ")
        return [*self.notes, f"Skipped {counted(len(self.problems), 'image')} that cannot be used: {examples}"]

    def class_counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))


def open_dataset(spec: DataSpec, *, as_source: bool = False) -> Dataset:
    """A dataset that is ready for use: any image that cannot be used is an error, unless the spec skips it."""
    dataset = inspect_dataset(spec, as_source=as_source)
    if dataset.problems and not spec.skip_unreadable:
        listed = first_few(dataset.problems, 10, "\n  ")
        raise InputError(
            f"{spec.path}: {counted(len(dataset.problems), 'image')} cannot be used:\n  {listed}\n"
            "Fix them, or leave them out with --skip-unreadable (in a study, `skip_unreadable: true`)."
        )
    if len(dataset.classes) < 2:
        raise InputError(
            f"{spec.path} has usable images of {counted(len(dataset.classes), 'class')}, and two are needed. "
            "Give a folder that has a subfolder per class, or a table of paths and labels."
            + "".join(f"\n{note}" for note in dataset.notes)
        )
    return dataset


def inspect_dataset(spec: DataSpec, *, as_source: bool = False) -> Dataset:
    """The usable images, with the others named in `problems`."""
    select = format1.select_images if spec.rules == 1 else select_images
    listing, rows, scale = select(spec, as_source=as_source)
    levels = deep_levels(rows)
    if levels:
        listing.notes.append(f"More than 8 bits in {counted(len(levels), 'image')}: {scale}.")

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
        notes=listing.notes + _case_notes(classes),
        scale=scale,
        deep=Counter(each.kind for each in levels),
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
    return [f"These labels differ only in case, and count as separate classes: {first_few(twins)}."] if twins else []

"""A checked dataset, in an order that depends on neither its layout nor its place on disk."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from cdcls.data.cache import cached, downloaded, map_in_threads
from cdcls.data.cells import TABLE_SUFFIXES
from cdcls.data.decoding import DECODER
from cdcls.data.images import CROPS, RESIZE_RATIO, read_image, square_view
from cdcls.data.scale import Kind, Scale, Span, plain_kind
from cdcls.data.spec import DataSpec, Entry, UnlabelledSpec
from cdcls.data.usable_images import deep_levels, usable_images
from cdcls.errors import InputError, counted, first_few
from cdcls.storage import digest

log = logging.getLogger(__name__)


PER_IMAGE = ("paths", "groups", "digests", "identities", "sketches")  # a dataset's lists


@dataclass(eq=False)
class Dataset:
    """Images sorted by class, then by file name."""

    spec: DataSpec
    layout: str
    paths: list[str]
    classes: list[str]
    labels: np.ndarray  # (N,) index into classes
    groups: list[str | None]
    digests: list[str]  # of the files
    identities: list[str]  # digests of the decoded pixels
    sketches: list[str]
    units: np.ndarray  # (N,) ids that join identical images and a group's. `gate.linked` adds near copies
    sizes: np.ndarray  # (N, 2) width and height
    problems: list[str] = field(default_factory=list)  # one per image that was left out
    notes: list[str] = field(default_factory=list)
    scale: Scale = field(default_factory=Scale)
    deep: Counter[Kind] = field(default_factory=Counter)  # how many images have more than eight bits

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files, classes, named groups and scale. It does not depend on where the files lie."""
        return digest([self.digests, self.labels.tolist(), joined_by(self.digests, self.groups).tolist(), *self.spans])

    def subset(self, rows: np.ndarray) -> "Dataset":
        """Some of the images. Classes that have none of them are dropped."""
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        lists: dict[str, Any] = {name: [getattr(self, name)[row] for row in rows] for name in PER_IMAGE}
        classes, units = [self.classes[label] for label in present], joined_by(self.units[rows].tolist())
        return replace(self, classes=classes, labels=labels, units=units, sizes=self.sizes[rows], **lists)

    @property
    def spans(self) -> list[tuple[Kind, Span]]:
        """As much of the scale as bears on these images. DICOM depths are named only where their spans differ."""
        spans = {kind: self.scale.span_of(kind) for kind in self.deep}
        if len({span for kind, span in spans.items() if plain_kind(kind) == "float"}) == 1:
            spans = {plain_kind(kind): span for kind, span in spans.items()}
        return sorted((kind, span) for kind, span in spans.items() if span)

    def for_model(self, scale: Scale) -> "Dataset":
        """The dataset with a model's pixel scale, where that suits the images."""
        dataset = replace(self, scale=self.scale.following(scale))
        if dataset.spans != self.spans:
            log.warning(
                "%s is read with the model's pixel scale instead of its own: %s. To set another, use --grey-range.",
                self.spec.path,
                dataset.scale,
            )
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
        return [
            f"{which} images are {size}, and are enlarged to an input of {image_size} px, which adds no detail. "
            "A smaller --image-size (in a study, `backbone.image_size`) is faster, but may score lower."
        ]

    @property
    def group_count(self) -> int | None:
        return len(set(self.groups) - {None}) or None

    def remarks(self) -> list[str]:
        """The notes, and one on the images that were skipped."""
        if not self.problems:
            return self.notes
        examples = first_few(self.problems, 2, ". ")
        skipped = f"Skipped {counted(len(self.problems), 'image')} that cannot be used: {examples}."
        return [*self.notes, f"{skipped} `cdcls data check --json` lists them all."]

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
            + "".join(f"\n{note}" for note in dataset.notes)
        )
    if len(dataset.classes) < 2 and not isinstance(spec, UnlabelledSpec):
        raise InputError(
            f"{spec.path} has usable images of {counted(len(dataset.classes), 'class')}, and two are needed. "
            "Give a folder that has a subfolder per class, or a table of paths and labels."
            + "".join(f"\n{note}" for note in dataset.notes)
        )
    return dataset


def inspect_dataset(spec: DataSpec, *, as_source: bool = False) -> Dataset:
    """The usable images, with the others named in `problems`."""
    has_images_beside = not spec.images and Path(spec.path).suffix.lower() in TABLE_SUFFIXES
    path, images = downloaded(spec.path, with_its_folder=has_images_beside), spec.images and downloaded(spec.images)
    local = spec.model_copy(update={"path": path, "images": images})
    listing, rows, scale = usable_images(local, as_source=as_source)
    levels = deep_levels(rows)
    if levels:
        listing.notes.append(
            f"More than 8 bits in {counted(len(levels), 'image')}: {scale}. "
            "To choose other values for black and white, use --grey-range LOW HIGH (in a study, `grey_range:`)."
        )

    labels = Counter(entry.label for entry, _ in rows)
    names = {label: unicodedata.normalize("NFC", label) for label in labels}
    names = _with_spacing_merged(names, labels, listing.notes)
    classes = _sorted_classes(set(names.values()))
    position = {name: index for index, name in enumerate(classes)}
    label_of = {label: position[name] for label, name in names.items()}
    rows.sort(key=lambda row: (label_of[row[0].label], _order(row[0]), row[0].path))
    groups, identities = [entry.group for entry, _ in rows], [scan.identity for _, scan in rows]
    return Dataset(
        spec=spec,
        layout=listing.layout,
        paths=[entry.path for entry, _ in rows],
        classes=classes,
        labels=np.array([label_of[entry.label] for entry, _ in rows], dtype=np.int64),
        groups=groups,
        digests=[scan.digest for _, scan in rows],
        identities=identities,
        sketches=[scan.sketch for _, scan in rows],
        units=joined_by(identities, groups),
        sizes=np.array([(scan.width, scan.height) for _, scan in rows], dtype=np.int64).reshape(-1, 2),
        problems=sorted(listing.problems),
        notes=listing.notes + _similar_class_notes(classes),
        scale=scale,
        deep=Counter(each.kind for each in levels),
    )


def joined_by(*columns: Sequence[Hashable]) -> np.ndarray:
    """(N,) ids, counted up in order, that join the rows which have the same value in any column. None joins none."""
    count, edges = len(columns[0]), []
    for column in columns:
        first: dict[Hashable, int] = {}
        edges += [
            (row, first[key]) for row, key in enumerate(column) if key is not None and first.setdefault(key, row) != row
        ]
    return connected(edges, count)


def connected(edges: Sequence[tuple[int, int]] | np.ndarray, count: int) -> np.ndarray:
    """(count,) the component of each node of a graph."""
    if not len(edges):
        return np.arange(count, dtype=np.int32)

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _order(entry: Entry) -> str:
    return unicodedata.normalize("NFC", entry.order or entry.path.rpartition(os.sep)[2])


def _sorted_classes(names: set[str]) -> list[str]:
    if all(name.isdecimal() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def _with_spacing_merged(names: dict[str, str], counts: Counter[str], notes: list[str]) -> dict[str, str]:
    """Label → class name, where labels that differ only in the spaces around their words have the commonest's name."""
    spellings: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for label in sorted(names, key=lambda label: (-counts[label], not label.isprintable(), len(label), label)):
        spellings[_visible_words(names[label])].append(label)
    merged = [labels for labels in spellings.values() if len({names[label] for label in labels}) > 1]
    if merged:
        listed = first_few((" and ".join(map(repr, labels)) for labels in merged), separator="; ")
        notes.append(
            f"These labels differ only in their spacing, and count as one class: {listed}. To keep them apart, "
            "rename one."
        )
    return {label: names[labels[0]] for labels in spellings.values() for label in labels}


def _visible_words(name: str) -> tuple[str, ...]:
    """A name's words, without control characters and zero-width ones."""
    visible = (char for char in name if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf"))
    return tuple("".join(visible).split())


def _similar_class_notes(classes: list[str]) -> list[str]:
    """A note on class names that may be spellings of one, as `Hair crack`, `hair_crack` and `haircrack`."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for name in classes:
        spellings[re.sub(r"[\s_]+|(?<=[^\W\d])-(?=\w)", "", name.casefold())].append(name)
    twins = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if not twins:
        return []
    return [
        f"These labels differ only in case, spaces, hyphens or underscores, and count as separate classes: "
        f"{first_few(twins, separator='; ')}. If they mean the same, spell them alike."
    ]


# Decoded images in a memory-mapped uint8 file, named by their content, that all trials on a machine share.

Pixels: TypeAlias = np.ndarray  # (N, side, side, 3) uint8


def evaluation_pixels(dataset: Dataset, size: int, crop: str = "center") -> Pixels:
    return _pixels(dataset, size, CROPS[crop])


def training_pixels(dataset: Dataset, size: int) -> Pixels:
    """Whole images, squashed to squares. Crops are drawn in the original proportions, which undoes that."""
    return _pixels(dataset, training_side(dataset, size), square_view)


def training_side(dataset: Dataset, size: int) -> int:
    """The side at which training images are cached: 1.5 × the input, which keeps detail for small crops."""
    return min(int(1.5 * size), int(dataset.sizes.max()))


def _pixels(dataset: Dataset, side: int, view: Callable[[Image.Image, int], np.ndarray]) -> Pixels:
    def build(draft: Path) -> None:
        if len(dataset) > 5000:
            log.info("Caching %s images of %s", f"{len(dataset):,}", dataset.spec.path)
        with draft.open("wb") as file:  # written, not mapped: memory stays flat, and a full disk is an OSError
            file.writelines(
                map_in_threads(lambda path: view(read_image(path, dataset.scale), side).tobytes(), dataset.paths)
            )

    name = f"pixels/{digest([DECODER, view.__name__, RESIZE_RATIO, dataset.spans, dataset.digests])}-{side}.u8"
    path = cached(name, build)
    if path.stat().st_size != len(dataset) * side * side * 3:  # cut short while the cache was being moved
        path.unlink(missing_ok=True)
        path = cached(name, build)
    return np.memmap(path, dtype=np.uint8, mode="r", shape=(len(dataset), side, side, 3))

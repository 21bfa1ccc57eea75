"""Finding a dataset's near copies.

Two images are near copies if their textures match far better than those of their other neighbours do. Parts that
all look alike in one fixture match well too, but none stands out, so they stay apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cdcls.data.cache import cached, map_in_threads
from cdcls.data.copies.neighbours import nearest_neighbours
from cdcls.data.copies.texture import GRAINS, Grain, blurred, matches, texture
from cdcls.data.dataset import Dataset
from cdcls.data.decoding import DECODER, decode, read_bytes
from cdcls.data.images import read_image
from cdcls.digests import digest
from cdcls.errors import first_few
from cdcls.progress import progress

MOST_SHOTS = 20  # of one object. More pass for a kind of image, whose members all look alike
MOST_SURVEYED = 5000
_CANDIDATES = 24
_RULES = 1  # part of the cache's key: raise it when the same images would give other sets


@dataclass(eq=False)
class NearCopies:
    dataset: Dataset
    rows: np.ndarray  # the images that were compared
    ids: np.ndarray  # for each of them. Near copies share one, and so do identical files

    def sets(self) -> list[np.ndarray]:
        """The rows of each set of near copies, leaving out those that consist of one file's identical copies."""
        order = np.argsort(self.ids, kind="stable")
        sets = np.split(self.rows[order], np.flatnonzero(np.diff(self.ids[order])) + 1)
        return [rows for rows in sets if len({self.dataset.digests[row] for row in rows}) > 1]

    def ungrouped(self) -> list[np.ndarray]:
        """The sets that the dataset's groups do not keep together already."""
        return [rows for rows in self.sets() if len(set(self.dataset.units[rows])) > 1]

    def units(self) -> np.ndarray:
        """For each of `rows`, ids that join the dataset's units further, by near copies."""
        own = self.dataset.units[self.rows]
        offset = own.max() + 1
        return _components(np.stack([own, offset + self.ids]), offset + self.ids.max() + 1)[own]

    def paths(self) -> list[list[str]]:
        return [[self.dataset.paths[row] for row in rows] for rows in self.sets()]

    def described(self, sets: Sequence[np.ndarray]) -> str:
        """How many images these sets hold, with an example, as the start of a sentence."""
        images = "sampled images" if len(self.rows) == MOST_SURVEYED < len(self.dataset) else "images"
        example = first_few((self.dataset.paths[row] for row in sets[0][:2]), separator=" and ")
        return f"{sum(map(len, sets)):,} of {len(self.rows):,} {images} have a near copy, such as {example}"


def find_near_copies(dataset: Dataset, rows: np.ndarray, features: np.ndarray | None = None) -> NearCopies:
    """The near copies among some rows. Their `features` (N, D) also lead to copies that are mirrored or moved far."""
    _, first, file_of = np.unique([dataset.digests[row] for row in rows], return_index=True, return_inverse=True)
    textures = _textures(dataset, rows[first])
    found = [nearest_neighbours(np.array([blurred(fine) for fine in textures[GRAINS[0]]]), _CANDIDATES)]
    if features is not None:
        found.append(nearest_neighbours(features[first], _CANDIDATES // 2))
    candidates = [np.unique(row[row >= 0]) for row in np.hstack(found)]

    # The rank at which an image's other neighbours start. It lies within its class, which must not pass for an object.
    labels = dataset.labels[rows[first]]
    ranks = np.clip(np.bincount(labels)[labels] // 2 + 1, 2, MOST_SHOTS)
    pairs = [pair for grain in GRAINS for pair in _standing_out(textures[grain], grain, candidates, ranks)]
    return NearCopies(dataset, rows, _components(np.array(pairs, int).reshape(-1, 2).T, len(first))[file_of])


def survey_near_copies(dataset: Dataset) -> NearCopies:
    """Enough near copies for a warning: by the pixels alone, and in a large dataset among a random sample."""
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:MOST_SURVEYED])
    if not len(rows):
        return NearCopies(dataset, rows, rows)

    def build(draft: Path) -> None:
        draft.write_bytes(find_near_copies(dataset, rows).ids.astype("<i4").tobytes())

    path = cached(f"scans/{digest([DECODER, _RULES, len(rows), dataset.fingerprint])}.copies", build)
    if path.stat().st_size != 4 * len(rows):  # cut short while the cache was being moved
        path.unlink()
        return survey_near_copies(dataset)
    return NearCopies(dataset, rows, np.fromfile(path, "<i4"))


def _textures(dataset: Dataset, rows: np.ndarray) -> dict[Grain, np.ndarray]:
    def read(row: int) -> list[np.ndarray]:
        # A thumbnail is quick to decode, but would be too small where the image itself is not large.
        large = dataset.sizes[row].min() >= 8 * GRAINS[0].side
        source = decode(read_bytes(dataset.paths[row]), thumbnail=True).picture if large else dataset.paths[row]
        image = read_image(source, dataset.scale).convert("L").convert("F")
        return [texture(image, grain) for grain in GRAINS]

    textures = {grain: np.empty((len(rows), grain.side, grain.side), np.int8) for grain in GRAINS}
    with progress("Looking for near copies", len(rows)) as advance:
        for number, found in enumerate(map_in_threads(read, rows)):
            for grain, each in zip(GRAINS, found, strict=True):
                textures[grain][number] = each
            advance(1)
    return textures


def _standing_out(
    textures: np.ndarray, grain: Grain, candidates: list[np.ndarray], ranks: np.ndarray
) -> Iterator[tuple[int, int]]:
    """The pairs that match better, by the grain's margin, than either image does with its other neighbours."""
    scores = []
    with progress(f"Comparing textures at {grain.side} px", len(textures)) as advance:
        for one, others in zip(textures, candidates, strict=True):
            scores.append(matches(one, textures[others], grain) if len(others) else np.zeros(0))
            advance(1)
    usual = np.array([np.sort(each)[-rank:].min(initial=1) for each, rank in zip(scores, ranks, strict=True)])
    for row, (others, each) in enumerate(zip(candidates, scores, strict=True)):
        for other in others[each - np.maximum(usual[row], usual[others]) > grain.margin]:
            yield row, other


def _components(edges: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(edges.shape[1]), edges), shape=(count, count))
    return connected_components(graph, directed=False)[1]

"""Near copies: one picture that was resized or saved again, or one object in another light.

Two images are near copies if their textures or thumbnails match far better than their other neighbours' do. Parts
that all look alike in one fixture match well too, but none stands out, so they stay apart.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from cdcls.data.cache import cached, map_in_threads
from cdcls.data.dataset import Dataset, connected, joined_by
from cdcls.data.decoding import DECODER, decode, read_bytes
from cdcls.data.scan import grey
from cdcls.progress import progress
from cdcls.storage import digest

MOST_SHOTS = 20  # of one object. More pass for a kind of image, whose members all look alike
FEW_SHOTS = 5  # the same, where a match stands out less
MOST_COMPARED = 5000  # among more images, only those whose sketches are alike are compared closely
_CANDIDATES = 24
_SMALLEST_TEXTURE = 16  # px
_RULES = 3  # part of the cache's key: raise it when the same images would give other sets
_LEAST_CONTRAST = 0.1  # grey levels: what is fainter comes from rounding
_CELL = 512  # vectors, on average


class TextureBand(NamedTuple):
    """The range of sizes of the details that a texture keeps. Lengths are in pixels of a square of `side`."""

    side: int
    finest: float
    coarsest: float
    strongest: float  # details count most at about this multiple of the image's median contrast, and less beyond
    shift: int  # the most by which a copy may be moved
    turns: bool  # whether a copy may be mirrored, or turned by right angles
    margin: float  # of correlation, by which a copy stands out from the other neighbours


BANDS = (
    # Parts of one kind share their outline and differ in their surface, so the fine band plays edges down.
    TextureBand(side=64, finest=0.8, coarsest=1.5, strongest=0.7, shift=4, turns=False, margin=0.35),
    # Blurred or tiny images have no surface to compare, and a copy that is zoomed or tilted matches only coarsely.
    TextureBand(side=32, finest=0.5, coarsest=1.4, strongest=1.4, shift=3, turns=True, margin=0.4),
)


def texture(image: Image.Image, band: TextureBand) -> np.ndarray:
    """(side, side) int8: a float image's details, each divided by the contrast around it."""
    grey = np.asarray(image.resize((band.side, band.side), Image.Resampling.BILINEAR))
    details = _blur(grey, band.finest) - _blur(grey, band.coarsest)
    contrast = np.sqrt(_blur(np.square(details), band.coarsest))
    usual = np.median(contrast) + _LEAST_CONTRAST
    weighted = details / (contrast + usual / 2 + np.square(contrast / band.strongest) / usual)
    return np.rint(64 * weighted).clip(-127, 127).astype(np.int8)


def mismatches(one: np.ndarray, others: np.ndarray, band: TextureBand) -> np.ndarray:
    """(K,) one minus the correlations of a texture with K others, each at its best shift and turn."""
    inner = slice(band.shift, -band.shift)
    middles = others[None, :, inner, inner]
    if band.turns:
        middles = np.concatenate([middles, middles[..., ::-1]])
        middles = np.concatenate([np.rot90(middles, turns, (2, 3)) for turns in range(4)])
    size = middles[0, 0].size
    shifted = sliding_window_view(one.astype(np.float32), middles.shape[2:]).reshape(-1, size)
    flat = middles.reshape(-1, size).astype(np.float32)
    best = (shifted @ flat.T).max(0).reshape(-1, len(others)).max(0)
    lengths = np.linalg.norm(shifted[len(shifted) // 2]) * np.linalg.norm(flat[: len(others)], axis=1)
    return 1 - best / np.maximum(lengths, 1)


def thumbnail(image: Image.Image) -> np.ndarray:
    """(32, 32) float32: a float image, blurred so that a small move changes it about linearly."""
    small = _blur(np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR)), 1)
    x = np.linspace(-1, 1, 32, dtype=np.float32)
    slope = x * (small.mean(0) @ x) + x[:, None] * (small.mean(1) @ x)  # as light from a side gives any image
    return small - small.mean() - slope / (x @ x)


def misfits(one: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(K,) the share of each other thumbnail that this one leaves unexplained."""
    rounding = one.size * _LEAST_CONTRAST**2
    return (np.square(residuals(one, others)).sum((1, 2)) + rounding) / (np.square(others).sum((1, 2)) + rounding)


def residuals(one: np.ndarray, others: np.ndarray) -> np.ndarray:
    """What is left of each other thumbnail once this one is relit, warped and blurred to fit it."""
    dy, dx = np.gradient(one)
    x = np.linspace(-1, 1, len(one), dtype=np.float32)
    lights_and_moves = [factor * each for factor in (1, x, x[:, None]) for each in (np.ones_like(one), one, dx, dy)]
    blurs = [np.gradient(dx, axis=1), np.gradient(dy, axis=0)]
    basis = np.linalg.qr(np.reshape([*lights_and_moves, np.square(one), *blurs], (-1, one.size)).T)[0]
    flat = others.reshape(len(others), one.size)
    return (flat - flat @ basis @ basis.T).reshape(others.shape)


def _blur(square: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur. At this size, two matrix products are several times as fast as a filter."""
    kernel = _kernel(len(square), sigma)
    return kernel @ square @ kernel.T


@cache
def _kernel(side: int, sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0)


def nearest_neighbours(vectors: np.ndarray, count: int, probes: int = 8) -> np.ndarray:
    """(N, count) the other rows of the greatest cosine about the mean, in no order, or -1 where too few were seen.

    Random rows serve as the centres of cells, and each row is compared with those of the `probes` cells nearest to it.
    So the time grows about linearly. That of an exact search grows with the square of N.
    """
    x = vectors - vectors.mean(0)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    centres = x[np.random.default_rng(0).choice(len(x), -(-len(x) // _CELL), replace=False)]
    nearest = np.empty((len(x), min(probes, len(centres))), int)
    for rows in _batches(np.arange(len(x))):
        nearest[rows] = np.argsort(-x[rows] @ centres.T)[:, :probes]

    found, cosines = np.full((len(x), count), -1), np.full((len(x), count), -2, np.float32)
    for cell in range(len(centres)):
        members = np.flatnonzero(nearest[:, 0] == cell)
        inside = x[members]
        for rows in _batches(np.flatnonzero((nearest == cell).any(1))):
            new = x[rows] @ inside.T
            new[rows[:, None] == members] = -3
            both = np.hstack([cosines[rows], new])
            best = np.argpartition(-both, count - 1)[:, :count]
            cosines[rows] = np.take_along_axis(both, best, 1)
            found[rows] = np.take_along_axis(np.hstack([found[rows], np.broadcast_to(members, new.shape)]), best, 1)
    return found


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(512, len(rows), 512))


@dataclass(eq=False)
class NearCopies:
    dataset: Dataset
    rows: np.ndarray  # the images that were compared
    ids: np.ndarray  # for each of them. Near copies share one, and so do identical images
    doubtful: np.ndarray  # ids that also join an image to a neighbour that cannot be told from a copy

    def sets(self) -> list[np.ndarray]:
        """The rows of each set of near copies, leaving out those that consist of one image's identical copies."""
        order = np.argsort(self.ids, kind="stable")
        sets = np.split(self.rows[order], np.flatnonzero(np.diff(self.ids[order])) + 1)
        return [rows for rows in sets if len({self.dataset.identities[row] for row in rows}) > 1]

    def ungrouped(self) -> list[np.ndarray]:
        """The sets that the dataset's groups do not keep together already."""
        return [rows for rows in self.sets() if len(set(self.dataset.units[rows])) > 1]

    def units(self) -> np.ndarray:
        """For each of `rows`, ids that join the dataset's units further, by near copies."""
        return joined_by(self.dataset.units[self.rows].tolist(), self.ids.tolist())

    def paths(self) -> list[list[str]]:
        return [[self.dataset.paths[row] for row in rows] for rows in self.sets()]

    def described(self, sets: Sequence[np.ndarray]) -> str:
        """How many images these sets hold, with an example, as the start of a sentence."""
        example = " and ".join(self.dataset.paths[row] for row in sets[0][:2])
        return f"{sum(map(len, sets)):,} of {len(self.rows):,} images have a near copy, such as {example}"


def find_near_copies(dataset: Dataset, rows: np.ndarray, features: np.ndarray | None = None) -> NearCopies:
    """The near copies among some rows. Their `features` (N, D) also lead to copies that are mirrored or moved far."""
    _, first, image_of = np.unique([dataset.identities[row] for row in rows], return_index=True, return_inverse=True)
    compared = np.arange(len(first))
    if features is None and len(first) > MOST_COMPARED:
        pairs, distances, usual = sketch_neighbours([dataset.sketches[row] for row in rows[first]])
        compared = np.unique(pairs[distances < 0.7 * usual])
    sure, doubtful = np.empty((2, 0, 2), int)
    if len(compared) > 1:
        sure, doubtful = _pairs(dataset, rows[first[compared]], None if features is None else features[first])
    ids = [connected(compared[pairs], len(first))[image_of] for pairs in (sure, np.vstack([sure, doubtful]))]
    return NearCopies(dataset, rows, *ids)


def survey_near_copies(dataset: Dataset) -> NearCopies:
    """The near copies among all images, by the pixels alone. They are kept in the cache."""
    rows = np.arange(len(dataset))

    def build(draft: Path) -> None:
        found = find_near_copies(dataset, rows)
        draft.write_bytes(np.array([found.ids, found.doubtful], "<i4").tobytes())

    path = cached(f"scans/{digest([DECODER, _RULES, MOST_COMPARED, dataset.fingerprint])}.copies", build)
    if path.stat().st_size != 8 * len(rows):  # cut short while the cache was being moved
        path.unlink()
        return survey_near_copies(dataset)
    return NearCopies(dataset, rows, *np.fromfile(path, "<i4").reshape(2, len(rows)))


def sketch_neighbours(sketches: Sequence[str], count: int = MOST_SHOTS) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs (P, 2) of an image and a neighbour, their sketches' distance in bits, and the `count`th neighbour's."""
    bits = np.frombuffer(bytes.fromhex("".join(sketches)), np.uint8).reshape(-1, 32)
    others = nearest_neighbours(np.unpackbits(bits, axis=1).astype(np.float32), count, probes=4)
    distances = np.where(others < 0, -1, np.bitwise_count(bits[:, None] ^ bits[others]).sum(2, int))
    rows, columns = np.nonzero(others >= 0)
    pairs = np.stack([rows, others[rows, columns]], axis=1)
    return pairs, distances[rows, columns], distances.max(1)[pairs].min(1)


def _pairs(dataset: Dataset, rows: np.ndarray, features: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (P, 2) of positions in `rows` that are near copies, and those that may be."""
    thumbnails, *textures = _views(dataset, rows)
    # Candidates are looked up by blurred textures, which a small shift hardly changes.
    blurred = np.array([_blur(fine.astype(np.float32), 2)[1::3, 1::3].ravel() for fine in textures[0]])
    found = [nearest_neighbours(blurred, _CANDIDATES)]
    if features is not None:
        found.append(nearest_neighbours(features, _CANDIDATES // 2))
    by_texture = [np.unique(row[row >= 0]) for row in np.hstack(found)]
    own_details = residuals(thumbnails.mean(0), thumbnails)[:, ::2, ::2]
    found.append(nearest_neighbours(own_details.reshape(len(rows), -1), _CANDIDATES))
    by_either = [np.unique(row[row >= 0]) for row in np.hstack(found)]

    # The rank at which an image's other neighbours start. It lies within its class, which must not pass for an object.
    ranks = np.clip(np.bincount(dataset.labels)[dataset.labels[rows]] // 2 + 1, 2, MOST_SHOTS)
    has_texture = dataset.sizes[rows].min(1) >= _SMALLEST_TEXTURE
    sure, doubtful = [], []
    for band, views in zip(BANDS, textures, strict=True):
        distances = _compared(views, by_texture, partial(mismatches, band=band))
        for row, others, own, usual in _beside_usual(distances, by_texture, ranks):
            sure += [(row, other) for other in others[usual - own > band.margin] if has_texture[[row, other]].all()]
    distances = _compared(thumbnails, by_either, misfits)
    for row, others, own, usual in _beside_usual(distances, by_either, ranks):
        sure += [(row, other) for other in others[own < 0.02 * usual]]
    for row, others, own, usual in _beside_usual(distances, by_either, ranks.clip(max=FEW_SHOTS)):
        sure += [(row, other) for other in others[own < 0.2 * usual]]
        doubtful += [(row, other) for other in others[(own < 0.6 * usual) & (own == own.min(initial=1))]]
    return np.array(sure, int).reshape(-1, 2), np.array(doubtful, int).reshape(-1, 2)


def _views(dataset: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    """The images' thumbnails, and their textures in each band."""

    def read(row: int) -> list[np.ndarray]:
        # A JPEG's draft is quick to decode, but would be too small where the image itself is not large.
        large = dataset.sizes[row].min() >= 8 * BANDS[0].side
        image = grey(decode(read_bytes(dataset.paths[row]), thumbnail=large))
        return [thumbnail(image), *(texture(image, band) for band in BANDS)]

    views = [np.empty((len(rows), 32, 32), np.float32)]
    views += [np.empty((len(rows), band.side, band.side), np.int8) for band in BANDS]
    with progress("Looking for near copies", len(rows)) as advance:
        for number, found in enumerate(map_in_threads(read, rows)):
            for array, view in zip(views, found, strict=True):
                array[number] = view
            advance(1)
    return views


def _compared(views: np.ndarray, candidates: list[np.ndarray], distance: Callable[..., np.ndarray]) -> list[np.ndarray]:
    """Each image's distances to its candidates."""
    distances = []
    with progress("Comparing images", len(views)) as advance:
        for one, others in zip(views, candidates, strict=True):
            distances.append(distance(one, views[others]) if len(others) else np.zeros(0))
            advance(1)
    return distances


def _beside_usual(
    distances: list[np.ndarray], candidates: list[np.ndarray], ranks: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Each image, its candidates, their distances, and how near either of the two is to its other neighbours."""
    usual = np.array([np.sort(each)[:rank].max(initial=0) for each, rank in zip(distances, ranks, strict=True)])
    for row, (others, own) in enumerate(zip(candidates, distances, strict=True)):
        yield row, others, own, np.minimum(usual[row], usual[others])

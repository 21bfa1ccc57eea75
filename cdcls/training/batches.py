"""An epoch's batches. They depend on the seed and the epoch's number alone, so a resumed run meets the same."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor
from torch.nn import functional as F

from cdcls import hardware
from cdcls.data import Dataset, Pixels, read_image, training_pixels
from cdcls.data.cache import map_in_threads
from cdcls.data.episodes import sample_episodes
from cdcls.methods.base import Batch
from cdcls.settings import TrainSettings

# Random resized crop, colour jitter and flip: drawn once, then applied per image or to a whole batch.

AREA, ASPECT, JITTER = (0.08, 1.0), (3 / 4, 4 / 3), 0.4
Span = tuple[float, float]


class Draws(NamedTuple):
    boxes: np.ndarray  # (B, 4) left, top, width, height in the original's pixels
    flips: np.ndarray  # (B,)
    factors: np.ndarray  # (B, 3) of brightness, contrast and saturation
    orders: np.ndarray  # (B, 3) the order in which those three apply


def draw(sizes: np.ndarray, rng: np.random.Generator, areas: Span = AREA, aspects: Span = ASPECT) -> Draws:
    """The distribution of torchvision's RandomResizedCrop, ColorJitter and RandomHorizontalFlip."""
    count, width, height = len(sizes), sizes[:, :1], sizes[:, 1:]
    # Ten tries each; the first that fits wins, and the last resort is the largest central crop.
    area = width * height * rng.uniform(*areas, (count, 10))
    aspect = np.exp(rng.uniform(np.log(aspects[0]), np.log(aspects[1]), (count, 10)))
    tries = np.rint(np.stack([np.sqrt(area * aspect), np.sqrt(area / aspect)], axis=-1))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(-1)
    found = fits.any(1, keepdims=True)
    largest = np.minimum(sizes, np.rint(np.hstack([height * aspects[1], width / aspects[0]])))
    extent = np.where(found, tries[np.arange(count), fits.argmax(1)], largest)
    corner = np.where(found, np.floor(rng.random((count, 2)) * (sizes - extent + 1)), (sizes - extent) // 2)
    return Draws(
        boxes=np.hstack([corner, extent]).astype(np.int64),
        flips=rng.random(count) < 0.5,
        factors=rng.uniform(1 - JITTER, 1 + JITTER, (count, 3)),
        orders=rng.random((count, 3)).argsort(1),
    )


def augment_image(image: Image.Image, draws: Draws, row: int, size: int) -> np.ndarray:
    """The exact path: (size, size, 3) uint8."""
    left, top, width, height = draws.boxes[row].tolist()
    image = image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BILINEAR)
    for step in draws.orders[row]:
        enhancer = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[step]
        image = enhancer(image).enhance(draws.factors[row, step])
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draws.flips[row] else image)


def coefficients(draws: Draws, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The draws as the numbers that `augment_batch` multiplies by.

    Geometry (B, 2, 2): centre and half-extent of the crop along x and y, where the image spans −1 to 1.
    Colour (B, 3, 3): each jitter step is a blend of the image, its grey version and its mean grey.
    """
    corner, extent = draws.boxes[:, :2] / sizes, draws.boxes[:, 2:] / sizes
    geometry = np.stack([2 * corner + extent - 1, extent], axis=1)
    geometry[draws.flips, 1, 0] *= -1
    factors = np.take_along_axis(draws.factors, draws.orders, axis=1)
    colour = np.stack([factors, *(np.where(draws.orders == order, 1 - factors, 0) for order in (2, 1))], axis=-1)
    return geometry.astype(np.float32), colour.astype(np.float32)


def augment_batch(images: Tensor, geometry: Tensor, colour: Tensor, size: int) -> Tensor:
    """The batched path: (B, 3, side, side) → (B, 3, size, size), both in [0, 1]."""
    steps = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    inside = 1 - 1 / images.shape[-1]  # the outermost pixel centres; MPS has no border padding
    x, y = (geometry[:, 0, :, None] + geometry[:, 1, :, None] * steps).clamp(-inside, inside).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    images = F.grid_sample(images, grid, align_corners=False)
    for step in colour[..., None, None, None].unbind(1):
        own, of_grey, of_mean = step.unbind(1)
        grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        images = torch.addcmul(of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True), images, own).clamp_(0, 1)
    return images


def restyle(content: Tensor, style: Tensor) -> Tensor:
    """The Fourier amplitude of `style` with the phase of `content`. Both are (B, 3, H, W) in [0, 1]."""
    spectrum = torch.polar(torch.fft.rfft2(style).abs(), torch.fft.rfft2(content).angle())
    return torch.fft.irfft2(spectrum, s=content.shape[-2:]).clamp(0, 1)


@dataclass(eq=False)
class Source:
    """What a trial trains on."""

    dataset: Dataset | None
    styles: list[tuple[Pixels, np.ndarray]] = field(default_factory=list)
    """Per restyled copy of the source: a target's evaluation pixels, and the rows that may lend a style."""
    unlabelled: list[Dataset] = field(default_factory=list)
    """Each target's pool."""


class UnlabelledImages:
    """Augmented views of the targets' pools. They are drawn with NumPy's global generator, which each epoch seeds."""

    def __init__(self, pools: list[Dataset], size: int, device: torch.device) -> None:
        self._pools = [(pool.sizes, training_pixels(pool, size)) for pool in pools]
        self.size, self._device = size, device
        self.smallest_pool = min(map(len, pools))

    def draw(self, count: int, views: int = 2) -> Tensor:
        """(views, count, 3, size, size) in [0, 1]: square crops of a fifth or more, with a flip and colour jitter."""
        rng = np.random.default_rng(np.random.randint(2**31))
        sizes, pixels = self._pools[rng.integers(len(self._pools))]
        rows = np.tile(rng.choice(len(sizes), count, replace=count > len(sizes)), views)
        draws = draw(sizes[rows], rng, areas=(0.2, 1), aspects=(1, 1))
        host = hardware.rows_for(self._device, pixels, rows), *map(torch.from_numpy, coefficients(draws, sizes[rows]))
        images, geometry, colour = (hardware.send(tensor, self._device) for tensor in host)
        return augment_batch(images.permute(0, 3, 1, 2) / 255, geometry, colour, self.size).unflatten(0, (views, -1))


class EmptyBatches:
    """The steps of a training without a source."""

    def __init__(self, steps: int, size: int, device: torch.device) -> None:
        labels = torch.zeros(0, dtype=torch.long, device=device)
        self._batches = steps * [Batch(torch.zeros(0, 3, size, size, device=device), labels, labels)]

    def __len__(self) -> int:
        return len(self._batches)

    def epoch(self, number: int) -> Iterator[Batch]:
        return iter(self._batches)


class Batches:
    def __init__(self, source: Source, train: TrainSettings, size: int, device: torch.device) -> None:
        assert source.dataset
        self.dataset, self.styles = source.dataset, source.styles
        self.train, self.size, self.device = train, size, device
        self.pixels = training_pixels(self.dataset, size) if train.augment == "batched" else None

    def __len__(self) -> int:
        train = self.train
        size = train.batch_size if train.objective == "classifier" else train.way * (train.shot + train.queries)
        return math.ceil(len(self.dataset) * (1 + len(self.styles)) / size)

    def epoch(self, number: int) -> Iterator[Batch]:
        """The batches of an epoch. A thread gathers the next while the device works on this one."""
        rng = np.random.default_rng([self.train.seed, number])
        first, *others = self._items(rng)
        with ThreadPoolExecutor(1) as pool:
            ready = self.gather(first, rng)
            for items in others:
                coming = pool.submit(self.gather, items, rng)
                yield self.finish(ready)
                ready = coming.result()
            yield self.finish(ready)

    def _items(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Item i is image i % N in style i // N. Under protonet a batch is an episode, class after class."""
        train, labels = self.train, np.tile(self.dataset.labels, 1 + len(self.styles))
        if train.objective == "classifier":
            return np.split(rng.permutation(len(labels)), range(train.batch_size, len(labels), train.batch_size))
        count = len(self)
        episodes = sample_episodes(labels, train.way, train.shot, train.queries, count, int(rng.integers(2**31)))
        return list(np.concatenate([episodes.support, episodes.query], axis=2).reshape(count, -1))

    def gather(self, items: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        """The host's share of a batch: on the batched path, one copy of each image's pixels."""
        styles, rows = np.divmod(items, len(self.dataset))
        sizes = self.dataset.sizes[rows]
        draws = draw(sizes, rng)
        arrays = {"labels": self.dataset.labels[rows], "styles": styles}
        if self.styles:
            arrays["restyled"] = np.flatnonzero(styles)
            lenders = [self.styles[style - 1] for style in styles[arrays["restyled"]]]
            lent = [pixels[rng.choice(allowed)] for pixels, allowed in lenders]
            arrays["lent"] = np.array(lent, np.uint8).reshape(-1, self.size, self.size, 3)
        if self.pixels is None:

            def augmented(index: int) -> np.ndarray:
                image = read_image(self.dataset.paths[rows[index]], self.dataset.scale)
                return augment_image(image, draws, index, self.size)

            pixels = torch.from_numpy(np.stack(list(map_in_threads(augmented, range(len(rows))))))
        else:
            arrays["geometry"], arrays["colour"] = coefficients(draws, sizes)
            pixels = hardware.rows_for(self.device, self.pixels, rows)
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"pixels": pixels}

    def finish(self, host: dict[str, Tensor]) -> Batch:
        """The device's share of a batch: augmentation and styles."""
        moved = {name: hardware.send(tensor, self.device) for name, tensor in host.items()}
        images = moved["pixels"].permute(0, 3, 1, 2) / 255
        if self.pixels is not None:
            images = augment_batch(images, moved["geometry"], moved["colour"], self.size)
        if len(restyled := moved.get("restyled", ())):
            images[restyled] = restyle(images[restyled], moved["lent"].permute(0, 3, 1, 2) / 255)
        return Batch(images, moved["labels"], moved["styles"])

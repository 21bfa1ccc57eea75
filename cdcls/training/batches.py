"""An epoch's batches. They depend on the seed and the epoch's number alone, so a resumed run meets the same."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cdcls import hardware
from cdcls.data import Dataset, Pixels, read_image, training_pixels
from cdcls.data.cache import map_in_threads
from cdcls.data.episodes import sample_episodes
from cdcls.methods.base import Batch
from cdcls.settings import TrainSettings
from cdcls.training.augment import augment_batch, augment_image, coefficients, draw, restyle


@dataclass(eq=False)
class Source:
    dataset: Dataset
    styles: list[tuple[Pixels, np.ndarray]] = field(default_factory=list)
    """Per restyled copy of the source: a target's evaluation pixels, and the rows that may lend a style."""


class Batches:
    def __init__(self, source: Source, train: TrainSettings, size: int, device: torch.device) -> None:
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

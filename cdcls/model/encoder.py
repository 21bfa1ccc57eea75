"""A model on a device, ready to turn images into features."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cdcls import hardware
from cdcls.data import ImageLike, Pixels, evaluation_view, read_image
from cdcls.data.cache import in_threads
from cdcls.errors import InputError
from cdcls.model.export import Export
from cdcls.model.loading import load_model
from cdcls.model.vit import ClsViT
from cdcls.settings import AdaptSettings, Precision


@dataclass(eq=False)
class Encoder:
    """What `cdcls.load` returns."""

    module: ClsViT = field(repr=False)
    """The PyTorch module: normalised images (batch, 3, size, size) → features."""
    precision: Precision = "fp32"
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    """The adaptation that the model was selected with."""

    @property
    def image_size(self) -> int:
        return self.module.image_size

    @property
    def batch_size(self) -> int:
        """A pass without gradients is short. A GPU gets more images, or it would wait for its kernels' launches."""
        return self.module.images_per_pass * (2 if self.module.device.type == "cuda" else 1)

    def embed(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Paths, PIL images or uint8 arrays → float32 features, one row per image."""
        views = self.views(images)
        features = [np.zeros((0, self.module.architecture.width), np.float32)]
        while batch := list(islice(views, self.batch_size)):
            features.append(self.features(np.stack(batch)).cpu().numpy())
        return np.concatenate(features)

    def views(self, images: Iterable[ImageLike]) -> Iterator[np.ndarray]:
        if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
            raise InputError(f"Expected a list of images, got {images!r}. Put a single image in a list.")
        return in_threads(lambda image: evaluation_view(read_image(image), self.image_size), images)

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.module.device, self.precision)

    @torch.no_grad()
    def features(self, pixels: Pixels, rows: np.ndarray | None = None, tokens: Tensor | None = None) -> Tensor:
        """(N, D) on the device for some rows of `pixels`, each with its own CLS token if `tokens` is given."""
        rows = np.arange(len(pixels)) if rows is None else rows
        features = torch.empty(len(rows), self.module.architecture.width, device=self.module.device)
        with self.autocast():
            for start in range(0, len(rows), self.batch_size):
                batch = slice(start, start + self.batch_size)
                images = self.module.prepare(pixels, rows[batch])
                features[batch] = self.module(images, None if tokens is None else tokens[batch])
        if not features.isfinite().all():
            raise FloatingPointError("the model's features are not finite (NaN); lower the learning rates")
        return features

    @classmethod
    def of(cls, export: Export, image_size: int | None, device: str | None, precision: Precision) -> "Encoder":
        if precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"precision is {precision!r}. Choose from: auto, fp32, bf16.")
        module = export.model(image_size).requires_grad_(False).to(hardware.pick_device(device))
        return cls(module, hardware.resolve_precision(precision, module.device), export.settings.adapt)


def load(
    model: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    device: str | None = None,
    precision: Precision = "fp32",
) -> Encoder:
    """Load an export, a checkpoint file, or a backbone by its timm or hub name."""
    return Encoder.of(load_model(model), image_size, device, precision)

"""A model on a device, ready to turn images into features."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdcls import hardware
from cdcls.data import ImageLike, Pixels, Scale, read_image
from cdcls.data.cache import map_in_threads
from cdcls.data.images import CROPS, several
from cdcls.errors import InputError
from cdcls.model.blocks import packed_weights
from cdcls.model.export import Export, Familiarity
from cdcls.model.features import Piece
from cdcls.model.loading import load_model
from cdcls.model.vit import ClsViT
from cdcls.settings import VIEWS, AdaptSettings, FeatureSettings, Precision


@dataclass(eq=False)
class Encoder:
    """What `cdcls.load` returns. For a folder that `cdcls fit` wrote, it is a `Classifier`."""

    module: ClsViT = field(repr=False)
    """The PyTorch module: normalised images (batch, 3, size, size) → features."""
    precision: Precision = "fp32"
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    """The adaptation that the model was selected with."""
    scale: Scale = field(default_factory=Scale)
    """Of 16-bit and float pixels."""

    @property
    def image_size(self) -> int:
        return self.module.image_size

    @property
    def width(self) -> int:
        """The length of an image's features."""
        return len(self.module.pieces_of(self.module.features)) * self.module.architecture.width

    @property
    def batch_size(self) -> int:
        """Images per pass without gradients. A GPU gets more, or it would wait for its kernels' launches."""
        return self.module.images_per_pass * (2 if self.module.device.type == "cuda" else 1)

    def embed(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Paths, PIL images or uint8 arrays → float32 features, one row per image."""
        features = [self.features(batch).cpu().numpy() for batch in self.batches(images)]
        return np.concatenate([np.zeros((0, self.width), np.float32), *features])

    def batches(self, images: Iterable[ImageLike]) -> Iterator[Pixels]:
        """The images as the model sees them, a few passes' worth at a time."""
        views = self.views(images)
        while batch := list(islice(views, 8 * self.batch_size)):
            yield np.stack(batch)

    def views(self, images: Iterable[ImageLike]) -> Iterator[np.ndarray]:
        crop = CROPS[self.module.features.crop]
        return map_in_threads(lambda image: crop(read_image(image, self.scale), self.image_size), several(images))

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.module.device, self.precision)

    def features(self, pixels: Pixels, rows: np.ndarray | None = None, tokens: Tensor | None = None) -> Tensor:
        """(N, P · D) on the device for some rows of `pixels`, each with its own CLS token if `tokens` is given."""
        own = self.module.features
        return self.pieces(pixels, self.module.pieces_of(own), own.views, rows, tokens).transpose(0, 1).flatten(1)

    @torch.no_grad()
    def pieces(
        self,
        pixels: Pixels,
        pieces: list[Piece],
        views: str,
        rows: np.ndarray | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """(P, N, D): the given pieces of some rows of `pixels`."""
        rows, size = np.arange(len(pixels)) if rows is None else rows, max(1, self.batch_size // VIEWS[views])
        found = torch.empty(len(pieces), len(rows), self.module.architecture.width, device=self.module.device)
        packing = packed_weights(self.module, self.module.tokens_per_pass) if len(rows) > size else nullcontext()
        with self.autocast(), packing:
            for start in range(0, len(rows), size):
                batch = slice(start, start + size)
                images = self.module.prepare(pixels, rows[batch])
                read = self.module.read(images, pieces, views, None if tokens is None else tokens[batch])
                found[:, batch] = read.transpose(0, 1)
        if not found.sum().isfinite():
            raise FloatingPointError(
                "the model's features are NaN or infinite; lower train.lr, or adapt.cls_lr if the head trains a token"
            )
        return found

    def scaled_for(self, scale: Scale) -> "Encoder":
        """The same model for images of this scale. It keeps its own where that suits them."""
        return replace(self, scale=scale.following(self.scale))

    def reading(self, features: FeatureSettings) -> "Encoder":
        """The same weights, from which other features are read."""
        module = copy.copy(self.module)
        module.features = features
        module.pieces_of(features)  # raises if it has no such blocks
        return replace(self, module=module)

    @staticmethod
    def of(export: Export, image_size: int | None, device: str | None, precision: Precision) -> "Encoder":
        if precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"precision is {precision!r}. Choose from: auto, fp32, bf16.")
        module = export.model(image_size).requires_grad_(False).to(hardware.pick_device(device))
        shared = module, hardware.resolve_precision(precision, module.device), export.settings.adapt, export.scale
        if not export.classes:
            return Encoder(*shared)
        familiarity = export.familiarity()
        return Classifier(
            *shared,
            classes_=np.array(export.classes),
            last_layer=export.last_layer().to(module.device),
            fitted_on=(export.image_size, export.settings.features),
            familiarity=familiarity.to(module.device) if familiarity else None,
        )


@dataclass(eq=False, kw_only=True)
class Classifier(Encoder):
    """A model that `cdcls fit` has given classes. It labels each image on its own."""

    classes_: np.ndarray
    last_layer: nn.Module = field(repr=False)
    """Features → probabilities."""
    fitted_on: tuple[int, FeatureSettings] = field(repr=False)
    familiarity: Familiarity | None = field(default=None, repr=False)
    """Features → whether each image is familiar. A classifier from an earlier release has none."""

    def classify(self, images: Iterable[ImageLike]) -> tuple[np.ndarray, np.ndarray | None]:
        """What `predict_proba` and `is_familiar` return, from one pass. The second is None without `familiarity`."""
        if (self.image_size, self.module.features) != self.fitted_on:
            size, features = self.fitted_on
            raise InputError(
                f"This classifier was fitted at {size} px, with the features {features.dotted()}. "
                "Leave the image size and the features as they are, or fit another."
            )
        probabilities, familiar = [np.zeros((0, len(self.classes_)), np.float32)], [np.zeros(0, bool)]
        for batch in self.batches(images):
            embedded = self.features(batch)
            probabilities.append(self.last_layer(embedded).cpu().numpy())
            if self.familiarity:
                familiar.append(self.familiarity(embedded).cpu().numpy())
        return np.concatenate(probabilities), np.concatenate(familiar) if self.familiarity else None

    def predict_proba(self, images: Iterable[ImageLike]) -> np.ndarray:
        """A column per class of `classes_`, calibrated for classes that are equally common."""
        return self.classify(images)[0]

    def is_familiar(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Whether each image is as near to a training image as 95% of new images of the same kind are."""
        familiar = self.classify(images)[1]
        if familiar is None:
            raise InputError(
                "This classifier is from an earlier cdcls, and cannot tell what is familiar. Fit it again."
            )
        return familiar

    def predict(self, images: Iterable[ImageLike]) -> np.ndarray:
        return self.classes_[self.predict_proba(images).argmax(1)]


def load(
    model: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    device: str | None = None,
    precision: Precision = "fp32",
    features: Mapping[str, Any] | None = None,
) -> Encoder:
    """Load an export, a classifier, a checkpoint file, or a backbone by name. `features` change its `features.*`."""
    encoder = Encoder.of(load_model(model), image_size, device, precision)
    return encoder.reading(encoder.module.features.replace(features or {}, "features"))

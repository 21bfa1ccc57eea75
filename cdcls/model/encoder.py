"""A model on a device, ready to turn images into features."""

import copy
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from cdcls.data.gate import FEWEST_UNLABELLED, MOST_UNLABELLED
from cdcls.data.images import CROPS, several
from cdcls.errors import InputError
from cdcls.model.blocks import packed_weights
from cdcls.model.export import Export, Familiarity
from cdcls.model.features import Piece
from cdcls.model.loading import load_model
from cdcls.model.neighbours import Neighbours
from cdcls.model.vit import ClsViT
from cdcls.settings import VIEWS, AdaptSettings, FeatureSettings, Precision

log = logging.getLogger(__name__)

USUAL_NEIGHBOURS = 10
_ENOUGH_TO_COMPARE = 64  # images, to tell whether they are like a pool
_LEAST_LIKENESS = 0.8  # among our four samples, images of another set had at most about 0.75
_GIVE_A_POOL = "Give unlabelled images like them with --unlabelled (in Python, `with_unlabelled`)."


@dataclass(eq=False)
class Encoder:
    """What `cdcls.load` returns. For a folder that `cdcls fit` wrote, it is a `Classifier`."""

    module: ClsViT = field(repr=False)
    """The PyTorch module: normalised images (batch, 3, size, size) → features, before any neighbours."""
    precision: Precision = "fp32"
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    """The adaptation that the model was selected with."""
    scale: Scale = field(default_factory=Scale)
    """Of 16-bit and float pixels."""
    neighbours: Neighbours | None = field(default=None, repr=False, kw_only=True)
    """Mixes the module's features with those of the nearest unlabelled images, if a pool of them is in use."""
    pools: dict[str, Neighbours] = field(default_factory=dict, repr=False, kw_only=True)
    """The export's pools, by target. The only one is in use. Of several, `suited_to` chooses."""

    @property
    def image_size(self) -> int:
        return self.module.image_size

    @property
    def width(self) -> int:
        """The length of an image's features."""
        if self.neighbours:
            return self.neighbours.pool.shape[1]
        return len(self.module.pieces_of(self.module.features)) * self.module.architecture.width

    @property
    def unlabelled_images(self) -> int:
        """How many the pool that is in use has."""
        return len(self.neighbours.pool) if self.neighbours else 0

    @property
    def batch_size(self) -> int:
        """Images per pass without gradients. A GPU gets more, or it would wait for its kernels' launches."""
        return self.module.images_per_pass * (2 if self.module.device.type == "cuda" else 1)

    def embed(self, images: Iterable[ImageLike]) -> np.ndarray:
        """Paths, PIL images or uint8 arrays → float32 features, one row per image."""
        features = [self.mixed(self.features(batch)).cpu().numpy() for batch in self.batches(images)]
        return np.concatenate([np.zeros((0, self.width), np.float32), *features])

    def with_unlabelled(
        self, images: Iterable[ImageLike], neighbours: int = USUAL_NEIGHBOURS, groups: np.ndarray | None = None
    ) -> "Encoder":
        """The same model, whose features are mixed with those of the nearest of these unlabelled images. Keep test
        images out of them. `groups` are integers that join the images of one patient, lesion or object.
        """
        images = list(several(images))
        if len(images) < FEWEST_UNLABELLED:
            raise InputError(f"Got {len(images)} unlabelled images. Give {FEWEST_UNLABELLED} or more.")
        sample = slice(None, None, math.ceil(len(images) / MOST_UNLABELLED))
        features = torch.from_numpy(self.using(None).embed(images[sample])).to(self.module.device)
        ids = torch.as_tensor(np.arange(len(images)) if groups is None else groups)[sample]
        return replace(self, pools={}).using(Neighbours.fit(features, ids, neighbours) if neighbours else None)

    def suited_to(self, images: Sequence[ImageLike]) -> "Encoder":
        """The same model, with the export's pool that is most like these images, or with none if all are unlike."""
        if not self.pools:
            return self
        some = self.using(None).embed(images[:: math.ceil(len(images) / _ENOUGH_TO_COMPARE)])
        likeness = {name: pool.likeness(torch.from_numpy(some)) for name, pool in self.pools.items()}
        nearest = max(likeness, key=likeness.__getitem__)
        if likeness[nearest] < _LEAST_LIKENESS:
            log.info("These images are unlike the model's unlabelled ones, so it uses no neighbours. %s", _GIVE_A_POOL)
            return self.using(None)
        log.info("Using the model's unlabelled images of %s.", nearest)
        return self.using(self.pools[nearest])

    def using(self, neighbours: Neighbours | None) -> "Encoder":
        module = copy.copy(self.module)
        module.features = module.features.replace({"neighbours": neighbours.count if neighbours else 0})
        return replace(self, module=module, neighbours=neighbours)

    def mixed(self, features: Tensor) -> Tensor:
        return self.neighbours(features) if self.neighbours else features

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
        """The same weights, from which other features are read. A pool serves only the features that it holds."""
        own, module = self.module.features, copy.copy(self.module)
        module.features = features
        module.pieces_of(features)  # raises if it has no such blocks
        changed = replace(self, module=module)
        if features == own:
            return changed
        if features.neighbours and features == own.replace({"neighbours": features.neighbours}):
            count = features.neighbours
            return changed._with_pools(
                {name: Neighbours(pool.state_dict(), count) for name, pool in self.pools.items()}
            )
        if features.neighbours and self.pools:
            log.info("The model's unlabelled images are left out, because they were read with other features.")
        return changed._with_pools({})

    def _with_pools(self, pools: dict[str, Neighbours]) -> "Encoder":
        changed = replace(self, pools=pools, neighbours=None)
        return changed if len(pools) > 1 else changed.using(next(iter(pools.values()), None))

    @staticmethod
    def of(export: Export, image_size: int | None, device: str | None, precision: Precision) -> "Encoder":
        if precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"precision is {precision!r}. Choose from: auto, fp32, bf16.")
        module = export.model(image_size).requires_grad_(False).to(hardware.pick_device(device))
        shared = module, hardware.resolve_precision(precision, module.device), export.settings.adapt, export.scale
        pools = {name: pool.to(module.device) for name, pool in export.neighbours().items()}
        if pools and module.image_size != export.image_size:
            log.info("The model's unlabelled images are left out, because they were read at %d px.", export.image_size)
            pools = {}
        if not export.classes:
            return Encoder(*shared)._with_pools(pools)
        familiarity = export.familiarity()
        return Classifier(
            *shared,
            classes_=np.array(export.classes),
            last_layer=export.last_layer().to(module.device),
            fitted_on=(export.image_size, export.settings.features),
            familiarity=familiarity.to(module.device) if familiarity else None,
        )._with_pools(pools)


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
            probabilities.append(self.last_layer(self.mixed(embedded)).cpu().numpy())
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
    encoder = encoder.reading(encoder.module.features.replace(features or {}, "features"))
    if features and features.get("neighbours") and not encoder.pools:
        raise InputError(f"{model} has no unlabelled images for these features. Give some with `with_unlabelled`.")
    return encoder

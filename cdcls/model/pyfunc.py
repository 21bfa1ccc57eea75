"""The loader module that an export's MLmodel file names. MLflow calls it; it does not import MLflow."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdcls.data.images import ImageLike, is_one_image
from cdcls.errors import InputError
from cdcls.model.encoder import Classifier, Encoder, load

_COLUMNS = ("path", "image")


class FeatureModel:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def predict(self, images: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """A row of features per image.

        An image is a file's bytes, the same in base64, a path, a PIL image or an array. They come alone, in a list, or
        in a table's column `image` or `path`. Floats of shape (N, 3, size, size) are taken to be preprocessed.
        """
        return self.encoder.mixed(self._features(images)).cpu().numpy()

    def _features(self, images: Any) -> Tensor:
        """The features before any neighbours."""
        images, size, device = _as_batch(images), self.encoder.image_size, self.encoder.module.device
        if isinstance(images, np.ndarray) and images.dtype.kind == "f" and images.shape[1:] == (3, size, size):
            batch = torch.tensor(images, dtype=torch.float32, device=device)
            self._require_normalised(batch)
            return self.encoder.module(batch)
        return torch.from_numpy(self.encoder.using(None).embed([_as_image(image) for image in images])).to(device)

    def _require_normalised(self, batch: Tensor) -> None:
        """Raise for floats that still lie in 0..255 or 0..1. The model would give wrong results without a sign."""
        module = self.encoder.module
        for image in batch:
            low, high = image.min().item(), image.max().item()
            levels = 255 * (image * module.std + module.mean)  # the 8-bit pixels, if it was normalised
            far_outside = levels.min() < -2 * 255 or levels.max() > 3 * 255
            only_divided = 0 <= low < high <= 1 and (levels - levels.round()).abs().max() > 0.01
            if far_outside or only_divided:
                mean, std = module.architecture.mean, module.architecture.std
                raise InputError(
                    f"An image of shape {tuple(image.shape)} has values from {low:.3g} to {high:.3g}, so it is not "
                    f"normalised. Give it as (height, width, 3), or scale it to 0..1, subtract {list(mean)} and divide "
                    f"by {list(std)}."
                )


class ClassifierModel(FeatureModel):
    encoder: Classifier

    def predict(self, images: Any, params: dict[str, Any] | None = None) -> Any:
        """A data frame of each image's `label`, `score`, `probability_CLASS` for every class, and `familiar`."""
        import pandas as pd  # comes with MLflow

        classifier = self.encoder
        features = self._features(images)
        found = classifier.last_layer(classifier.mixed(features)).cpu().numpy()
        columns = {"label": classifier.classes_[found.argmax(1)], "score": found.max(1)}
        columns |= {f"probability_{name}": column for name, column in zip(classifier.classes_, found.T, strict=True)}
        if classifier.familiarity:
            columns["familiar"] = classifier.familiarity(features).cpu().numpy()
        return pd.DataFrame(columns)


def _as_batch(given: Any) -> Any:
    """What was passed or posted, as something that has an entry per image."""
    if hasattr(given, "columns") or isinstance(given, Mapping):
        given = _image_column(given)
    if isinstance(given, list) and given and isinstance(given[0], list) and len(set(map(np.shape, given))) == 1:
        given = np.array(given)  # from JSON
    if is_one_image(given):
        return [given]
    return given


def _image_column(table: Any) -> Any:
    names = [name for name in _COLUMNS if name in table] or list(table)
    if not names:
        raise InputError("The input has no column. Give the images in one that is named `image`.")
    if hasattr(table, "columns") and _is_image_text(str(names[0])):  # a CSV without a header
        return [names[0], *table[names[0]]]
    return table[names[0]]


def _is_image_text(text: str) -> bool:
    """Whether it is a file in base64, or the path of one, and so no column's name."""
    is_base64 = re.fullmatch(r"(data:[^,]*,)?[A-Za-z0-9+/=\s]{40,}", text) and " " not in text.strip()
    return bool(is_base64) or (_takes_paths() and "." in text and os.path.isfile(text))


def _takes_paths() -> bool:
    """A request must not make the server open its own files."""
    return "_MLFLOW_IS_IN_SERVING_ENVIRONMENT" not in os.environ


def _as_image(given: Any) -> ImageLike:
    if isinstance(given, Mapping):
        given = _image_column(given)
    if isinstance(given, list):
        return np.array(given)
    if not isinstance(given, str):
        return given
    if _takes_paths() and os.path.isfile(given):
        return given
    try:
        return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", given), validate=True)
    except ValueError:
        if _takes_paths():
            return given
        raise InputError(f"{given[:60]!r} is not base64. Post each image file's content in base64.") from None


def _load_pyfunc(path: str) -> FeatureModel:
    model = load(path)
    return ClassifierModel(model) if isinstance(model, Classifier) else FeatureModel(model)

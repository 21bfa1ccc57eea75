"""The loader module that an export's MLmodel file names. MLflow calls it; it does not import MLflow."""

from typing import Any

import numpy as np
import torch

from cdcls.model.encoder import Classifier, Encoder, load


class FeatureModel:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def predict(self, images: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Features of paths, images, a data frame's `path` column, or preprocessed floats (N, 3, size, size)."""
        if hasattr(images, "columns"):
            images = images["path" if "path" in images.columns else images.columns[0]]
        if isinstance(images, np.ndarray) and images.dtype.kind == "f":
            module = self.encoder.module
            return module(torch.tensor(images, dtype=torch.float32, device=module.device)).cpu().numpy()
        return self.encoder.embed(images)


class ClassifierModel(FeatureModel):
    encoder: Classifier

    def predict(self, images: Any, params: dict[str, Any] | None = None) -> Any:
        """A data frame with each image's `label`, its `score`, and a `probability_CLASS` for every class."""
        import pandas as pd  # comes with MLflow

        classes, features = self.encoder.classes_, torch.from_numpy(super().predict(images))
        found = self.encoder.last_layer(features.to(self.encoder.module.device)).cpu().numpy()
        each = {f"probability_{name}": column for name, column in zip(classes, found.T, strict=True)}
        return pd.DataFrame({"label": classes[found.argmax(1)], "score": found.max(1)} | each)


def _load_pyfunc(path: str) -> FeatureModel:
    model = load(path)
    return ClassifierModel(model) if isinstance(model, Classifier) else FeatureModel(model)

"""The loader module that an export's MLmodel file names. MLflow calls it; it does not import MLflow."""

from typing import Any

import numpy as np
import torch

from cdcls.model.encoder import Encoder, load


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


def _load_pyfunc(path: str) -> FeatureModel:
    return FeatureModel(load(path))

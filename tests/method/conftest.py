import numpy as np
import pytest
import torch

from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.model import load_model
from cdcls.training import Source, Trainer
from tests.toys import TRAINING


@pytest.fixture
def near(toys):
    return open_dataset(DataSpec(path=str(toys.near)))


@pytest.fixture
def trainer(toys, near):
    def make(changes=None, clusters=None, device="cpu", labelled=True):
        settings = TRAINING.replace(changes or {})
        styles = [(evaluation_pixels(near, 16), np.arange(len(near)))] * bool(settings.train.styles)
        source = Source(
            open_dataset(DataSpec(path=str(toys.source))) if labelled else None,
            styles,
            [near] * settings.trains_on_unlabelled,
        )
        return Trainer(load_model(toys.backbone).backbone, settings, source, torch.device(device), clusters)

    return make

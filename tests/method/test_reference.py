"""Every shipped ablation's arms train as they did in the first release. That release wrote the figures.

A change that has to move them also raises `cdcls.keys.ARITHMETIC_VERSION`.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.keys import training_key_fields
from cdcls.model import load_model
from cdcls.storage import digest
from cdcls.training import Source, Trainer
from search.study import load_study
from tests.toys import ROOT, write_backbone

REFERENCE = ROOT / "tests" / "fixtures" / "trainings.json"
TOY = {
    "backbone.image_size": 8,
    "train.epochs": 2,
    "train.batch_size": 24,
    "train.backbone_lr_scale": 0.5,
    "train.precision": "fp32",
    "train.shot": 2,
    "train.queries": 2,
}


def trained_arms(name, toys, folder):
    """Per arm: the name of its training, each epoch's losses, and random projections of its weights."""
    backbone = load_model(write_backbone(folder / "vit", depth=12)).backbone
    source, near = (open_dataset(DataSpec(path=str(path))) for path in (toys.source, toys.near))
    study, trainings, arms = load_study(name), {}, {}
    for arm in study.arms:
        settings = study.arm_settings(arm).replace(TOY)
        count, key = settings.domains.count, digest(training_key_fields(settings, 6))
        if count != "classes" and count > 6:
            continue
        if key not in trainings:
            styles = [(evaluation_pixels(near, 8), np.arange(len(near)))] if settings.train.styles else []
            clusters = [label * count // 6 for label in range(6)] if settings.clusters_needed(6) else None
            trainer = Trainer(backbone, settings, Source(source, styles), torch.device("cpu"), clusters)
            losses = [trainer.run_epoch() for _ in range(2)]
            trainer.save_weights(folder / f"{key}.safetensors")
            trainings[key] = {"key": key, "losses": losses, "weights": projections(folder / f"{key}.safetensors")}
        arms[arm] = trainings[key]
    return arms


def projections(path):
    sums = {}
    for name, tensor in sorted(load_file(path).items()):
        if "qkv.bias" not in name:  # the keys' bias has no gradient but rounding errors, which Adam magnifies
            group = "blocks" if "blocks" in name else name
            sums[group] = sums.get(group, 0) + float(tensor.ravel() @ np.random.default_rng(0).normal(size=tensor.size))
    return {group: sums[group] for group in ("blocks", "vit.cls_token", "domain_tokens", "classifier")}


@pytest.mark.slow
@pytest.mark.parametrize("name", json.loads(REFERENCE.read_text()))
def test_losses_and_weights_are_the_first_releases(toys, tmp_path, name):
    then, now = json.loads(REFERENCE.read_text())[name], trained_arms(name, toys, tmp_path)
    assert now.keys() == then.keys()
    for arm, expected in then.items():
        assert now[arm]["key"] == expected["key"]
        assert now[arm]["losses"] == [pytest.approx(losses, rel=1e-4) for losses in expected["losses"]]
        assert now[arm]["weights"] == pytest.approx(expected["weights"], abs=1e-3)

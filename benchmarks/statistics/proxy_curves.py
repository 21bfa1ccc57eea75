"""Trains a grid of settings on the paper's backbone, and writes the scores that `benchmarks.statistics.proxy` reads.

python -m benchmarks.statistics.proxy_curves SAMPLES > benchmarks/statistics/proxy_curves.csv

The rate is constant, so the score at an epoch is also the final score of a training that is only so long.
"""

import csv
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.samples import thinned
from cdcls import hardware
from cdcls.data import DataSpec, open_dataset
from cdcls.fewshot import Evaluator, accuracy, split_target
from cdcls.model import Encoder, load_backbone
from cdcls.settings import EvaluationSettings, TrialSettings
from cdcls.training import Source, Trainer

# The CLS token joins at block 1 throughout. A later block is so much worse that any proxy would see it.
GRID = {
    "domains.orth_weight": [1, 100],
    "domains.count": [1, "classes"],
    "domains.lr_scale": [0.003, 0.3],
    "train.backbone_lr_scale": [0.0003, 0.003, 0.03],
}
FIXED = {"backbone.image_size": 48, "train.batch_size": 32, "train.lr": 0.003, "train.precision": "fp32"}
SCORED = [1, 3, 9, 27]  # epochs
EVALUATION = EvaluationSettings(episodes=1000)


def scores(source, pools, point):
    """On the selection images at each scored epoch, and then on the test images."""
    settings = TrialSettings().replace(FIXED | point)
    trainer = Trainer(load_backbone(settings.backbone), settings, Source(source), hardware.pick_device())

    def score(part):
        evaluator = Evaluator(Encoder(trainer.model, settings.train.precision))
        outcomes = evaluator.outcomes(pools[part].thinned(50, 0), EVALUATION, settings.adapt)
        return round(fmean(map(accuracy, outcomes.values())), 2)

    for epoch in SCORED:
        while trainer.epoch < epoch:
            trainer.run_epoch()
        yield score("select")
    yield score("test")


if __name__ == "__main__":
    torch.set_num_threads(1)
    hardware.keep_freed_memory()
    samples, table = Path(sys.argv[1]), csv.writer(sys.stdout, lineterminator="\n")
    with tempfile.TemporaryDirectory() as scratch:
        paths = thinned(samples / "caltech/train", 2, Path(scratch)), samples / "EuroSAT"
        source, target = (open_dataset(DataSpec(path=str(path))) for path in paths)
        pools = split_target(target, "split", EVALUATION).pools
        table.writerow([*GRID, *(f"epoch {epoch}" for epoch in SCORED), "test"])
        for values in product(*GRID.values()):
            table.writerow([*values, *scores(source, pools, dict(zip(GRID, values, strict=True)))])
            sys.stdout.flush()

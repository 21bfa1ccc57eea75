"""Trains a grid of settings to the end, and writes their learning curves for `benchmarks.statistics.replay` to read.

python -m benchmarks.statistics.curves SAMPLES > benchmarks/statistics/curves.csv
"""

import csv
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch
from joblib import cpu_count

from benchmarks.samples import thinned
from cdcls import hardware
from cdcls.data import DataSpec, open_dataset
from cdcls.fewshot import Evaluator, accuracy, split_target
from cdcls.model import Encoder, load_model
from cdcls.settings import EvaluationSettings, TrialSettings
from cdcls.training import Source, Trainer

GRID = {
    "cls.block": [1, 2, 12],
    "cls.init": ["random", "pretrained"],
    "domains.lr_scale": [1e-6, 1e-2, 1],
    "train.backbone_lr_scale": [1e-5, 1e-3, 1e-2, 1e-1],
}
SCORED = [1, 2, 3, 4, 9]  # epochs
FIXED = {"backbone.image_size": 42, "train.batch_size": 32}


def rows():
    """Blocks 1 and 2 in bf16, block 12 in fp32. Half of block 1 is repeated in fp32, and with another seed."""
    grid = [dict(zip(GRID, values, strict=True)) for values in product(*GRID.values())]
    repeated = [point for point in grid if point["cls.block"] == 1 and point["train.backbone_lr_scale"] in (1e-5, 1e-2)]
    early, late = ([point for point in grid if point["cls.block"] in blocks] for blocks in [(1, 2), (12,)])
    parts = [(repeated, "fp32", 0), (repeated, "bf16", 1), (early, "bf16", 0), (late, "fp32", 0)]
    for points, precision, seed in parts:
        yield from (point | {"train.precision": precision, "train.seed": seed} for point in points)


def curve(source, target, row):
    torch.set_num_threads(1)
    hardware.keep_freed_memory()
    settings, evaluation = TrialSettings().replace(FIXED | row), EvaluationSettings(episodes=1000)
    pool = split_target(target, "split", evaluation).pools["select"].thinned(50, 0)
    trainer = Trainer(load_model("facebook/dinov2-small").backbone, settings, Source(source), hardware.pick_device())
    scores = []
    for epoch in SCORED:
        while trainer.epoch < epoch:
            trainer.run_epoch()
        outcomes = Evaluator(Encoder(trainer.model, settings.train.precision)).outcomes(
            pool, evaluation, settings.adapt
        )
        scores.append(round(fmean(map(accuracy, outcomes.values())), 2))
    return [*row.values(), *scores]


if __name__ == "__main__":
    samples, table = Path(sys.argv[1]), csv.writer(sys.stdout, lineterminator="\n")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(cpu_count(), get_context("spawn")) as pool:
        paths = thinned(samples / "caltech/train", 4, Path(scratch)), samples / "EuroSAT"
        source, target = (open_dataset(DataSpec(path=str(path))) for path in paths)
        table.writerow([*next(rows()), *(f"epoch {epoch}" for epoch in SCORED)])
        for line in pool.map(partial(curve, source, target), rows()):
            table.writerow(line)
            sys.stdout.flush()

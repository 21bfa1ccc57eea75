"""How long training waits for a slow bucket: a real S3 server on loopback, held to 30 ms a request and 50 MB/s.

python -m benchmarks.speed.slow_storage [EPOCHS]

The checkpoints are a ViT-S's. Each epoch is one step, drawn out to the 5 s that a GPU needs for an epoch of `paper`.
"""

import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from cdcls.training import Trainer
from search.runner.checkpoints import Checkpoints
from tests.buckets import another_machine, s3_server
from tests.toys import run_here, write_backbone, write_dataset, write_study

EPOCH_SECONDS = 5
epochs, real_step, real_write = int(sys.argv[1]) if sys.argv[1:] else 100, Trainer.step, Checkpoints._write
steps, writes = [], []


def step(trainer, batch):
    started = time.monotonic()
    losses = real_step(trainer, batch)
    time.sleep(max(0, started + EPOCH_SECONDS - time.monotonic()))
    steps.append((started, time.monotonic()))
    return losses


def write(checkpoints, files):
    started = time.monotonic()
    real_write(checkpoints, files)
    writes.append((started, time.monotonic(), sum(each.nbytes for file in files.values() for each in file.values())))


with tempfile.TemporaryDirectory() as scratch, s3_server(0.03, 50e6), another_machine():
    root = Path(scratch)
    toys = SimpleNamespace(
        backbone=write_backbone(root / "vit", embed_dim=384, depth=12, num_heads=6, patch_size=16),
        source=write_dataset(root / "source", 2, 2),
        near=write_dataset(root / "near", seed=1),
        far=write_dataset(root / "far", seed=2),
    )
    study = write_study(root / "study.yaml", toys, {"trial.train.epochs": epochs, "trial.train.batch_size": 4})
    with patch.object(Trainer, "step", step), patch.object(Checkpoints, "_write", write):
        run_here(study, Path("s3://lab/run"), kind="train")

total, training = writes[-1][1] - steps[0][0], sum(end - start for start, end in steps)
print(
    f"{len(steps)} epochs in {total:.0f} s, with {len(writes)} checkpoints of up to "
    f"{max(size for *_, size in writes) / 1e6:.0f} MB and {max(end - start for start, end, _ in writes):.1f} s. "
    f"Training waited {total - training:.1f} s, or {1 - training / total:.1%}, "
    f"of which {writes[-1][1] - steps[-1][1]:.1f} s at the end."
)

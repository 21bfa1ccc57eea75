"""Image passes of the `paper` search as `--dry-run` counts them, against 50 plain runs.

The count depends on the datasets' sizes alone, so blank images and a tiny ViT stand in for the real ones.

python -m benchmarks.paper_cost
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.toys import COMMAND, write_backbone

CLASS_SIZES = {
    "miniImagenet": [600] * 64,
    "CropDiseases": [len(part) for part in np.array_split(range(43_456), 38)],
    "EuroSAT": [2700] * 10,
    "ISIC": [1113, 6705, 514, 327, 1099, 115, 142],
    "ChestX": [4215, 1093, 3955, 9547, 2139, 2705, 2194],
}

with tempfile.TemporaryDirectory() as scratch:
    root, colour = Path(scratch), 0
    for name, sizes in CLASS_SIZES.items():
        for label, size in enumerate(sizes):
            (folder := root / name / str(label)).mkdir(parents=True)
            for _ in range(size):
                Image.new("RGB", (4, 4), colour := colour + 1).save(folder / f"{colour}.bmp")  # no two alike
    backbone = f"trial.backbone={{name: {write_backbone(root / 'vit', depth=12)}, image_size: 16}}"
    plan = subprocess.check_output(
        [*COMMAND, "search", "paper", "--out", root / "out", "--set", backbone, "--dry-run", "--json"],
        env=os.environ | {"CDCLS_DATA": scratch, "CDCLS_CACHE": str(root / "cache")},
    )
passes = {name: stage["image_passes"] for name, stage in json.loads(plan)["stages"].items()}
run = 100 * sum(map(sum, CLASS_SIZES.values()))  # each epoch trains on the source and embeds every target
print(f"{passes}; one plain run {run:,}")
for name, total in [("without", sum(passes.values()) - passes["confirmation"]), ("with", sum(passes.values()))]:
    print(f"{name} confirmation: {total:,}, or {total / run:.1f} plain runs: {50 * run / total:.1f}× fewer than 50")

"""The memory of the study `unlabelled` on DINO at 64 px, with a pool of 100,000 generated images.

python -m benchmarks.speed.large_pool SAMPLES [IMAGES]

It adds up all processes of the search, Ray's too, and counts the memory that they share once.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def memory_of(driver):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


samples, count, rng = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100_000, np.random.default_rng(0)
with tempfile.TemporaryDirectory() as scratch:
    (pool := Path(scratch, "pool")).mkdir()
    for number in range(count):
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(pool / f"{number}.jpg")
    settings = [f"targets.mine={samples / 'EuroSAT'}", f"targets.mine.unlabelled={pool}", "resources.max_concurrent=1"]
    settings += ["trial.backbone.image_size=64", "trial.train.epochs=1", "search.trials=1", "search.first=[]"]
    command = [sys.executable, "-m", "search", "search", "unlabelled", "--out", f"{scratch}/out"]
    command += [f"--set={setting}" for setting in settings]
    started, peak = time.monotonic(), 0
    with subprocess.Popen(command, env=os.environ | {"CDCLS_CACHE": f"{scratch}/cache"}) as driver:
        while driver.poll() is None:
            peak = max(peak, memory_of(psutil.Process(driver.pid)))
            time.sleep(1)
    assert driver.returncode == 0
    print(f"{count:,} images: {time.monotonic() - started:.0f} s, and at most {peak / 1e9:.1f} GB")

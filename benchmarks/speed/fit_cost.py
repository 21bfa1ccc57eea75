"""The CPU time and peak memory of the whole of `cdcls fit`, as the images and the classes grow.

OMP_NUM_THREADS=1 python -m benchmarks.speed.fit_cost 10000x10 100000x10 3000x300   as IMAGESxCLASSES

The images are simulated, at 32 px. The backbone has random weights and sees four patches, so embedding costs little.
It has a ViT-S's 12 blocks of width 384, so its features cost as much memory and time as a real one's.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import wraps
from pathlib import Path

import numpy as np
from PIL import Image

STEPS = ("embed", "find_near_copies", "cross_validate")


def write_images(folder, count, classes):
    """A class is a faint pattern under noise, so that the classes overlap and the fits are not trivial."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        pattern = np.kron(rng.normal(128, 10, (4, 4, 3)), np.ones((8, 8, 1)))
        (folder / str(label)).mkdir(parents=True)
        for index in range(count // classes):
            noise = np.kron(rng.normal(0, 25, (8, 8, 3)), np.ones((4, 4, 1))) + rng.normal(0, 10, pattern.shape)
            Image.fromarray((pattern + noise).clip(0, 255).astype(np.uint8)).save(folder / f"{label}/{index}.jpg")


def measure(folder):
    """Run the command in this process, and keep its figures."""
    from cdcls.cli import main
    from cdcls.fitting import fit

    seconds = {}

    def timed(function):
        @wraps(function)
        def run(*arguments):
            start, result = time.process_time(), function(*arguments)
            seconds[function.__name__] = time.process_time() - start
            return result

        return run

    for step in STEPS:
        setattr(fit, step, timed(getattr(fit, step)))
    sys.argv[1:] = ["fit", f"{folder}/data", "--model", f"{folder}/backbone", "--out", f"{folder}/out", "--json"]
    try:
        main()
    finally:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        Path(folder, "cost.json").write_text(json.dumps(seconds | {"all": time.process_time(), "peak": peak}))


def compare(sizes):
    from tests.toys import write_backbone

    print("| Images | Classes | Embedding | Near copies | Choosing and fitting | In all | Peak memory | Chosen |")
    for size in sizes:
        count, classes = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_images(folder / "data", count, classes)
            shape = {"embed_dim": 384, "depth": 12, "num_heads": 6, "mlp_ratio": 0.25}
            write_backbone(folder / "backbone", img_size=32, patch_size=16, **shape)
            command = [sys.executable, "-m", "benchmarks.speed.fit_cost", "--measure", name]
            result = json.loads(subprocess.check_output(command, env=os.environ | {"CDCLS_CACHE": f"{name}/cache"}))
            cost = json.loads((folder / "cost.json").read_text())
        chosen = ", ".join(str(result["settings"][key]) for key in ("features.blocks", "adapt.method", "adapt.penalty"))
        times = " | ".join(f"{cost[step]:.0f} s" for step in (*STEPS, "all"))
        print(
            f"| {count:,} | {classes} | {times} | {cost['peak']:.1f} GB | {chosen}: "
            f"{result['balanced_accuracy']:.1f}%, {result['near_copies']} near copies |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        measure(sys.argv[2])
    else:
        compare(sys.argv[1:])

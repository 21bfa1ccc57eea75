"""Listing, checking, grouping and caching many images: time should grow in proportion, and memory stay flat.

python -m benchmarks.speed.data_scaling [--size 112] [--images 10000 100000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

MEASURE = """
import resource, sys, time
started = time.perf_counter()
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.data.gate import linked
dataset = linked(open_dataset(DataSpec(path=sys.argv[1])))
dataset.fingerprint
pixels = evaluation_pixels(dataset, int(sys.argv[2]))
seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"{seconds:.1f} s, {time.process_time():.1f} s of CPU, ", end="")
print(f"peak memory {peak / 1024:.0f} MB, cache {pixels.nbytes / 1e6:.0f} MB")
"""


def write_images(folder, count):
    """64 px JPEGs, as EuroSAT's. One in a hundred is a darker copy of the one before."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index // 2 % 100}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % 100 != 1:
            pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels // 2 if index % 100 == 1 else pixels).resize((64, 64)).save(path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", default="112")
parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
arguments = parser.parse_args()
for count in arguments.images:
    with tempfile.TemporaryDirectory() as scratch:
        write_images(Path(scratch, "data"), count)
        for label in ("first time", "again"):
            print(f"{count:,} images, {label}: ", end="", flush=True)
            environment = os.environ | {"CDCLS_CACHE": f"{scratch}/cache"}
            subprocess.run(
                [sys.executable, "-c", MEASURE, f"{scratch}/data", arguments.size], env=environment, check=True
            )

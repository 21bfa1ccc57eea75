"""The CPU time of `cdcls fit` against that of embedding, and how what follows the embedding grows.

OMP_NUM_THREADS=1 python -m benchmarks.speed.fit_cost EUROSAT   its folder of classes

The larger dataset is simulated, by adding noise to copies of the 500 images' features.
"""

import os
import resource
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import cdcls
from benchmarks.samples import thinned
from cdcls.cli import main
from cdcls.fitting import dataset
from cdcls.fitting.embedded import Embedded
from cdcls.fitting.validation import cross_validate

calls = []


def timed(name, function, *arguments):
    start, result = time.process_time(), None
    with suppress(SystemExit):
        result = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name}: {time.process_time() - start:.1f} s, and at most {peak:.1f} GB so far", flush=True)
    return result


def recorded(images, features, seed):
    calls.append((images, features))
    return timed("Cross-validating 500", cross_validate, images, features, seed)


with tempfile.TemporaryDirectory() as folder:
    os.environ["CDCLS_CACHE"] = f"{folder}/cache"
    data, encoder = (
        thinned(Path(sys.argv[1]), 50, Path(folder, "data")),
        cdcls.load("facebook/dinov2-small", image_size=112),
    )
    timed("Embedding 500", encoder.embed, sorted(data.glob("*/*")))
    dataset.cross_validate = recorded
    sys.argv[1:] = ["fit", str(data), "--out", f"{folder}/classifier", "--image-size", "112"]
    timed("The whole command", main)

((images, features),) = calls
torch.manual_seed(0)
pieces = {key: x.repeat(10, 1) + x.std(0) * torch.randn(5000, x.shape[1]) for key, x in images.pieces.items()}
larger = Embedded(pieces, np.tile(images.labels, 10), np.tile(images.units, 10))
print(timed("Cross-validating 5,000", cross_validate, larger, features).candidate[1:])

"""What tuning costs beside the embedding, in time and in memory. The study `quick` has 48 combinations.

python -m benchmarks.speed.tuning DATASET [DATASET ...]   the selection images of real datasets
python -m benchmarks.speed.tuning                         random images, as many as select in the paper's benchmark
"""

import argparse
import resource
import time

import numpy as np
import torch

import cdcls
from cdcls import hardware
from cdcls.data import Dataset, DataSpec, evaluation_pixels, open_dataset
from cdcls.fewshot import Evaluator, Pool, split_target
from cdcls.fewshot.tuning import scored_combinations
from cdcls.score import mean_accuracy
from cdcls.settings import EvaluationSettings, TrialSettings
from search.study import load_study

BENCHMARK = {"CropDiseases": (21_728, 38), "EuroSAT": (13_500, 10), "ISIC": (5_007, 7), "ChestX": (12_924, 7)}
CPU = torch.device("cpu")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="*")
parser.add_argument("--study", default="quick")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--image-size", type=int, default=112)
parser.add_argument("--episodes", type=int, default=2000)
arguments = parser.parse_args()


def random_pool(name, count, classes):
    rng, spec = np.random.default_rng(count), DataSpec(path=name)
    images, names = list(rng.integers(0, 256, (count, 8, 8, 3), np.uint8)), [f"{name}{row}" for row in range(count)]
    labels, sizes = np.arange(count) * classes // count, np.full((count, 2), 8)
    return Pool(Dataset(spec, "", images, names[:classes], labels, [None] * count, names, sizes), np.arange(count))


def measured(grid):
    """Seconds of processor time for embedding and in all, the best combination, and the peak of memory so far."""
    evaluator, embedding = Evaluator(encoder), []

    def timed(*inputs, pieces=encoder.pieces):
        started = time.process_time()
        found = pieces(*inputs)
        embedding.append(time.process_time() - started)
        return found

    evaluator.encoder = encoder.reading(encoder.module.features)
    evaluator.encoder.pieces = timed
    started = time.process_time()
    best = scored_combinations(evaluator, pools, evaluation, TrialSettings(), grid)[0]
    return (
        sum(embedding),
        time.process_time() - started,
        best,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


hardware.keep_freed_memory()  # as a worker does
evaluation = EvaluationSettings(episodes=arguments.episodes)
encoder = cdcls.load(arguments.model, image_size=arguments.image_size, device=CPU.type, precision="auto")
pools = {
    path: split_target(open_dataset(DataSpec(path=path)), "split", evaluation).pools["select"]
    for path in arguments.data
} or {name: random_pool(name, *shape) for name, shape in BENCHMARK.items()}
for pool in pools.values():
    evaluation_pixels(pool.dataset, arguments.image_size)

images = sum(len(pool.rows) for pool in pools.values())
print(f"{images:,} images in {encoder.precision}; {torch.get_num_threads()} threads of {hardware.describe(CPU)}")
for name, grid in (("untuned", {}), ("tuned", load_study(arguments.study).tune)):
    embedding, total, best, peak = measured(grid)
    print(
        f"{name}: {embedding:.1f} s embedding, {total - embedding:.1f} s scoring, peak {peak / 1e9:.2f} GB; "
        f"{mean_accuracy(best.accuracies):.2f} with {best.chosen}",
        flush=True,
    )

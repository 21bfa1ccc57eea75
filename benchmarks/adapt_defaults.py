"""The grid behind the defaults of adapt.steps, adapt.lr and adapt.cls_lr. It sees selection images only.

python benchmarks/adapt_defaults.py DATASET [DATASET ...]
"""

import argparse
from itertools import product

import numpy as np

import cdcls
from cdcls.data import DataSpec, open_dataset
from cdcls.fewshot import Evaluator, accuracy, split_target
from cdcls.settings import AdaptSettings, EvaluationSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+")
parser.add_argument("--model", default="facebook/dinov2-small")
arguments = parser.parse_args()
datasets = [open_dataset(DataSpec(path=path)) for path in arguments.data]


def compare(image_size, episodes, grid):
    evaluator = Evaluator(cdcls.load(arguments.model, image_size=image_size))
    evaluation = EvaluationSettings(episodes=episodes)
    pools = [split_target(dataset, "split", evaluation).pools["select"] for dataset in datasets]
    print(f"{image_size} px, {episodes} episodes: mean accuracy, then per dataset and shot")
    for settings in grid:
        adapt = AdaptSettings(**settings)
        cells = [accuracy(each) for pool in pools for each in evaluator.outcomes(pool, evaluation, adapt).values()]
        print(f"{np.mean(cells):.2f}", np.round(cells, 2), settings, flush=True)


head = {"method": "finetune", "cls": "fix"}
compare(112, 2000, [{}, *(head | {"lr": lr, "steps": n} for lr, n in product((0.01, 0.1, 1), (10, 30, 100)))])
token = {"method": "finetune", "cls": "train", "lr": 0.1}
compare(56, 30, [token | {"cls_lr": lr, "steps": 10} for lr in (0, 1e-4, 1e-3, 1e-2)])

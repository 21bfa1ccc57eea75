"""Each adaptation method at its defaults, against prototypes on the same episodes of the test images.

python -m benchmarks.accuracy.heads DATASET [DATASET ...]
"""

import argparse
from pathlib import Path

import cdcls
from cdcls.data import DataSpec, open_dataset
from cdcls.fewshot import Evaluator, PairedOutcomes, accuracy, paired_interval, split_target
from cdcls.settings import AdaptSettings, EvaluationSettings

METHODS = {
    "prototypes, centred": {"normalize": "center"},
    "finetune, fix": {"method": "finetune", "cls": "fix"},
    "transductive, fix": {"method": "transductive", "cls": "fix"},
    "finetune, train": {"method": "finetune", "cls": "train"},
    "finetune, decouple": {"method": "finetune", "cls": "decouple"},
    "transductive, train": {"method": "transductive", "cls": "train"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--image-size", type=int, default=56)
parser.add_argument("--finetune-episodes", type=int, default=30)
arguments = parser.parse_args()

evaluator = Evaluator(cdcls.load(arguments.model, image_size=arguments.image_size))
evaluation = EvaluationSettings(finetune_episodes=arguments.finetune_episodes)
for path in arguments.data:
    pool = split_target(open_dataset(DataSpec(path=path)), "split", evaluation).pools["test"]
    reference = evaluator.outcomes(pool, evaluation, AdaptSettings())
    print(
        f"| {Path(path).name} | prototypes | {evaluation.episodes} |",
        *(f"{accuracy(each):.2f} |" for each in reference.values()),
    )
    for name, settings in METHODS.items():
        cells = []
        for shot, outcomes in evaluator.outcomes(pool, evaluation, AdaptSettings(**settings)).items():
            episodes = pool.episodes(evaluation, shot).first(count := len(outcomes))
            found = paired_interval(
                [[PairedOutcomes(episodes, pool.labels, pool.units, reference[shot][None, :count], outcomes[None])]]
            )
            cells.append(f"{accuracy(outcomes):.2f}, {found.difference:+.2f} ({found.low:+.2f} to {found.high:+.2f}) |")
        print(f"| | {name} | {count} |", *cells, flush=True)

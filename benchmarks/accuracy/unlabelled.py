"""What unlabelled images give, on DINO ViT-S/16.

python -m benchmarks.accuracy.unlabelled table STUDY...
python -m benchmarks.accuracy.unlabelled flattery STUDY...

Each STUDY is the folder of a finished `cdcls search unlabelled`.

`table` prints a row for each, and their mean. Its last two columns tune the untrained backbone as the control
`neighbours` does, but with a poorer pool.

`flattery` measures how much more a model gains on the images that were its pool than on others. Each half of the
images is the pool in turn, so that the halves' own difference cancels.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from cdcls import hardware
from cdcls.fewshot import Evaluator, Pool, paired_interval
from cdcls.fewshot.evaluation import scored_combinations
from cdcls.fewshot.intervals import Outcomes, accuracy_interval
from cdcls.model import Backbone, Encoder, build_model
from cdcls.training import Source, Trainer, restore_model
from search.kinds import kind_of
from search.record import Record
from search.record.datasets import stored_data
from search.record.folder import backbone_path
from search.schedule.verdict import OutcomeReader

TARGET = "mine"


@dataclass(eq=False)
class EmbeddingOnce(Encoder):
    """Embeds the whole dataset at the first call, so that its many pools cost one pass."""

    known: dict = field(default_factory=dict)

    def pieces(self, pixels, pieces, views, rows=None, tokens=None):
        if missing := [piece for piece in pieces if piece not in self.known]:
            self.known.update(zip(missing, super().pieces(pixels, missing, views), strict=True))
        return torch.stack([self.known[piece][rows] for piece in pieces])


class Finished:
    def __init__(self, folder):
        self.record = record = Record.open(folder)
        self.study, self.target = record.manifest.study, stored_data(folder, record.manifest)[1][TARGET]
        self.controls = {trial.name: trial for trial in record.trials if trial.kind == "control"}
        self.backbone = Backbone.open(backbone_path(folder, record.manifest.backbone(self.study.trial)))
        self.name = f"{Path(self.target.dataset.spec.path).name}, {self.study.trial.backbone.image_size} px"

    def evaluator(self, model=None):
        model = model or build_model(self.backbone, self.study.trial)
        return Evaluator(EmbeddingOnce(model.eval(), self.study.trial.train.precision))

    def scored(self, evaluator, part, pool_rows, settings, grid):
        """The best of the grid on one part, with these rows as the unlabelled images, and its outcomes by shot."""
        dataset, evaluation = self.target.dataset, self.study.evaluation
        pool = Pool(dataset, self.target.pools[part].rows, Pool(dataset, pool_rows))
        best = scored_combinations(evaluator, {TARGET: pool}, evaluation, settings, grid)[0]
        return best.settings, [
            Outcomes(pool.episodes(evaluation, shot), pool.labels, pool.units, right[None])
            for shot, right in best.outcomes[TARGET].items()
        ]


def poorer_pools(selection):
    """The rows of a pool whose classes are as uneven as 10 to 1, and of one that lacks half of the classes."""
    rng = np.random.default_rng(0)
    by_class = [rng.permutation(selection.rows[selection.labels == label]) for label in np.unique(selection.labels)]
    by_class = [by_class[label] for label in rng.permutation(len(by_class))]
    shares = np.geomspace(1, 0.1, len(by_class))
    uneven = [rows[: max(1, round(share * len(rows)))] for rows, share in zip(by_class, shares, strict=True)]
    return np.concatenate(uneven), np.concatenate(by_class[: len(by_class) // 2])


def columns(done):
    """The test outcomes of the untrained backbone, and of each other column."""
    reader, evaluator = OutcomeReader(done.record, "test"), done.evaluator()
    trials = [
        *(done.controls[name] for name in ("untrained", "tuned", "neighbours")),
        kind_of(done.record).best_trial(),
    ]
    found = [list(reader.of([trial])[TARGET].values()) for trial in trials]
    for rows in poorer_pools(done.target.pools["select"]):
        chosen, _ = done.scored(evaluator, "select", rows, done.controls["untrained"].settings, done.study.tune)
        found.append(done.scored(evaluator, "test", rows, chosen, {})[1])
    return found


def gain(pairs):
    """The mean gain over some datasets, each with the outcomes of a model and of its reference."""
    cells = [[ours.against(theirs.right) for ours, theirs in zip(*pair, strict=True)] for pair in pairs]
    return paired_interval(cells)


def print_row(name, datasets):
    accuracy, low, high = accuracy_interval([untrained for untrained, *_ in datasets])
    gains = [gain([(each[column], each[0]) for each in datasets]) for column in range(1, len(datasets[0]))]
    cells = [f"{each.difference:+.1f} ± {each.high - each.difference:.1f}" for each in gains]
    print("|", " | ".join([name, f"{accuracy:.1f} ({low:.1f} to {high:.1f})", *cells]), "|", flush=True)


def table(studies):
    print("| Target | Untrained | Tuned | Neighbours | Best model | Uneven pool | Half the classes |")
    datasets = []
    for done in studies:
        datasets.append(columns(done))
        print_row(done.name, datasets[-1:])
    print_row("Mean", datasets)


def flattery(studies):
    print("| Target | Neighbours | Training | Both |")
    for done in studies:
        trial = max((each for each in done.record.trials if each.kind == "search"), key=lambda each: each.score or 0)
        halves = {part: pool.rows for part, pool in done.target.pools.items()}
        swapped = Trainer(
            done.backbone,
            trial.settings,
            Source(None, [], [done.target.dataset.subset(halves["test"])]),
            hardware.pick_device(),
        )
        for _ in range(trial.settings.train.epochs):
            swapped.run_epoch()
        trained = {
            "select": done.evaluator(restore_model(done.backbone, trial.settings, done.record.weights_of(trial))[0]),
            "test": done.evaluator(swapped.plain_model()),
        }
        untrained, cells = dict.fromkeys(halves, done.evaluator()), []
        for evaluators, count in [(untrained, 10), (trained, 0), (trained, 10)]:
            settings = trial.settings.replace({"features.neighbours": count})
            pairs = [
                [done.scored(evaluators[pool], part, halves[pool], settings, {})[1] for pool in (part, other)]
                for part, other in [("select", "test"), ("test", "select")]
            ]
            found = gain(pairs)
            cells.append(f"{found.difference:+.1f} ± {found.high - found.difference:.1f}")
        print("|", " | ".join([done.name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["table", "flattery"])
    parser.add_argument("studies", type=Path, nargs="+")
    arguments = parser.parse_args()
    hardware.keep_freed_memory()
    {"table": table, "flattery": flattery}[arguments.what](map(Finished, arguments.studies))


if __name__ == "__main__":
    main()

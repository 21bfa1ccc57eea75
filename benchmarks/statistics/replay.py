"""Samplers and early stopping at equal cost, on the real learning curves of curves.csv; and what bf16 changes.

The search's own sampler and rungs run one trial at a time. Scores between the grid's points are interpolated.

python -m benchmarks.statistics.replay [--seeds 40]
"""

import argparse
from itertools import count, islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import RegularGridInterpolator
from scipy.stats import sem, spearmanr

from benchmarks.statistics.curves import GRID, SCORED
from search.design.requests import TrialRequest
from search.kinds import kind_of
from search.record import DatasetInfo, EpochResult, EvalResult, Manifest, Record
from search.record.entries import backbone_key
from search.schedule.pruning import should_prune
from search.schedule.sampler import Sampler
from search.study import load_study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=40)
seeds = range(parser.parse_args().seeds)

BUDGETS = (45, 90)  # epochs: five and ten whole trainings
STRATEGIES = [
    ["sampler=random", "early_stopping=none"],
    ["sampler=random"],
    ["sampler=tpe", "start=uniform"],
    ["sampler=tpe", "early_stopping=none"],
    ["sampler=tpe"],
    ["sampler=tpe", "first_rung=3"],
    ["sampler=tpe", "reduction=2"],
    ["sampler=gp", "start=uniform"],
    ["sampler=gp"],
]
index = ["train.precision", "train.seed", *GRID]
table = pd.read_csv(Path(__file__).with_name("curves.csv"), index_col=index).sort_index()
grid = table.loc["bf16", 0].combine_first(table.loc["fp32", 0])


def position(name, value):
    return GRID[name].index(value) if name == "cls.init" else np.log(value)


interpolate = RegularGridInterpolator(
    [[position(name, value) for value in values] for name, values in GRID.items()],
    grid.loc[pd.MultiIndex.from_product(GRID.values())].to_numpy().reshape(*map(len, GRID.values()), -1),
)


def empty_record(strategy, seed):
    space = {
        name: values if name == "cls.init" else {"low": values[0], "high": values[-1], "log": name != "cls.block"}
        for name, values in GRID.items()
    }
    overrides = ["trial.train.epochs=9", f"search.seed={seed}", *(f"search.{each}" for each in strategy)]
    study = load_study("paper", overrides).updated(space=space)
    source = DatasetInfo(
        fingerprint="", layout="", images=1, classes=[""] * 64, groups=None, skipped_images=0, notes=[]
    )
    backbones = {backbone_key(study.trial.backbone): ""}
    return Record(
        Path(), Manifest(id="", name="", kind="search", study=study, source=source, targets={}, backbones=backbones)
    )


def replay(strategy, seed):
    """Per trial: the epochs spent by its end, whether it was completed, and the score that it had or would have had."""
    record, spent = empty_record(strategy, seed), 0
    sampler, study = Sampler(record), record.manifest.study
    for number in count():
        record.trials.append(
            trial := TrialRequest("", "search", sampler.suggest()).as_trial(record.manifest, number, None)
        )
        (curve,) = interpolate([position(name, trial.params[name]) for name in GRID])
        for epoch in range(1, 10):
            score = curve[SCORED.index(epoch)] if epoch in study.rungs() else None
            trial.curve.append(EpochResult(losses={}, time=0, score=score))
            if should_prune(trial, score, record.trials, study.rungs(), study.search.reduction):
                trial.state = "pruned"
                break
        else:
            trial.state = "complete"
            trial.results["select"] = EvalResult(accuracies={"": {0: curve[-1]}}, outcomes="", time=0)
        spent += len(trial.curve)
        yield spent, trial.state == "complete", curve[-1]


first, last = grid.iloc[:, 0], grid.iloc[:, -1]
print(f"The best of the grid scores {last.max():.2f}. Rank correlation with the last epoch:")
for name, part in [("all", grid), ("block 1", grid.loc[1])]:
    print(f"  {name}:", {column: round(float(spearmanr(part[column], part.iloc[:, -1])[0]), 2) for column in part})
print("Mean curves at block 1:", grid.loc[1].groupby("cls.init").mean().round(2), sep="\n")
print(
    "Places after the first epoch of the final top ten:", first.rank(ascending=False)[last.nlargest(10).index].tolist()
)

other = table.loc["fp32", 0].loc[[1]].iloc[:, -1]
for name, scores in [("fp32", other), ("another seed", table.loc["bf16", 1].iloc[:, -1])]:
    gap = scores - last[scores.index]
    print(f"{name} against bf16, {len(gap)} settings: rank correlation {spearmanr(scores, last[scores.index])[0]:.2f}")
    print(gap.abs().groupby("train.backbone_lr_scale").agg(["mean", "max"]).round(2))

spent = np.array([[row[0] for row in islice(replay([], seed), 50)] for seed in seeds])
for trials in (16, 50):
    expected = kind_of(empty_record([f"trials={trials}"], 0)).forecast()["search"].trained
    print(f"{trials} trials take {spent[:, trials - 1].mean():.0f} epochs, and --dry-run expects {expected:.0f}")

print(f"Best complete trial after {BUDGETS} epochs (± standard error); runs that stopped their best, and its lead")
for strategy in STRATEGIES:
    runs = [np.array(list(takewhile(lambda row: row[0] <= max(BUDGETS), replay(strategy, seed)))).T for seed in seeds]
    bests = np.array([[(done * scores)[spent <= most].max() for most in BUDGETS] for spent, done, scores in runs])
    lost = np.array([scores.max() for _, _, scores in runs]) - bests[:, -1]
    found = "  ".join(f"{mean:.2f} ± {error:.2f}" for mean, error in zip(bests.mean(0), sem(bests), strict=True))
    stopped = f"{(lost > 0).mean():.0%}, mean {lost.mean():.2f}, largest {lost.max():.2f}"
    print(f"  {' '.join(strategy):36} {found}  {stopped}", flush=True)

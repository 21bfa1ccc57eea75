"""Samplers and early stopping at equal cost, on the real learning curves of curves.csv; and what bf16 changes.

The search's own sampler and rungs run one trial at a time. Scores between the grid's points are interpolated.

python -m benchmarks.statistics.replay [--seeds 40]
"""

import argparse
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import RegularGridInterpolator
from scipy.stats import sem, spearmanr

from benchmarks.statistics.curves import GRID, SCORED
from benchmarks.statistics.replaying import empty_record, replayed_trials
from search.schedule.forecast import before_the_start, remaining_jobs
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
    ["sampler=tpe", "first_rung=1"],
    ["sampler=tpe", "first_rung=2", "reduction=2"],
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


def study_of(strategy, seed):
    space = {
        name: values if name == "cls.init" else {"low": values[0], "high": values[-1], "log": name != "cls.block"}
        for name, values in GRID.items()
    }
    overrides = ["trial.train.epochs=9", f"search.seed={seed}", *(f"search.{each}" for each in strategy)]
    return load_study("paper", overrides).updated(space=space)


def curve_of(params):
    (curve,) = interpolate([position(name, params[name]) for name in GRID])
    return dict(zip(SCORED, curve, strict=True))


def replay(strategy, seed):
    """Per trial: the epochs spent by its end, whether it was completed, and the score that it had or would have had."""
    spent = 0
    for trial in replayed_trials(study_of(strategy, seed), curve_of):
        spent += len(trial.curve)
        yield spent, trial.state == "complete", curve_of(trial.params)[9]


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
    jobs = remaining_jobs(before_the_start(empty_record(study_of([f"trials={trials}"], 0)).manifest))
    expected = sum(job.epochs for job in jobs if job.stage == "search")
    print(f"{trials} trials take {spent[:, trials - 1].mean():.0f} epochs, and --dry-run expects {expected:.0f}")

print(f"Best complete trial after {BUDGETS} epochs (± standard error); runs that stopped their best, and its lead")
for strategy in STRATEGIES:
    runs = [np.array(list(takewhile(lambda row: row[0] <= max(BUDGETS), replay(strategy, seed)))).T for seed in seeds]
    bests = np.array([[(done * scores)[spent <= most].max() for most in BUDGETS] for spent, done, scores in runs])
    lost = np.array([scores.max() for _, _, scores in runs]) - bests[:, -1]
    found = "  ".join(f"{mean:.2f} ± {error:.2f}" for mean, error in zip(bests.mean(0), sem(bests), strict=True))
    stopped = f"{(lost > 0).mean():.0%}, mean {lost.mean():.2f}, largest {lost.max():.2f}"
    print(f"  {' '.join(strategy):36} {found}  {stopped}", flush=True)

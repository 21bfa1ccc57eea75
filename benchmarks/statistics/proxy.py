"""Do early stopping and a proxy of a third of the epochs find as good a winner? A replay of proxy_curves.csv.

python -m benchmarks.statistics.proxy [--seeds 100]

The finalists are confirmed by their full-length scores on the selection images. The winner's score is its test score.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import sem, spearmanr

from benchmarks.statistics.proxy_curves import GRID, SCORED
from benchmarks.statistics.replaying import replayed_trials
from search.record import ranking
from search.study import load_study

TRIALS = 12
EPOCHS = SCORED[-1]
PROXY = [f"search.proxy={{train.epochs: {EPOCHS // 3}}}"]
SEARCHES = [  # name, overrides, finalists
    ("full, no early stopping", ["search.early_stopping=none"], 2),
    ("full", [], 2),
    ("full, first rung at epoch 1", ["search.first_rung=1"], 2),
    ("proxy", PROXY, 2),
    ("proxy", PROXY, 1),
    ("proxy, first rung at epoch 1", [*PROXY, "search.first_rung=1"], 2),
]

table = pd.read_csv(Path(__file__).with_name("proxy_curves.csv"), dtype={"domains.count": str}, index_col=list(GRID))


def row_of(params):
    return table.loc[tuple(str(params[name]) if name == "domains.count" else params[name] for name in GRID)]


def curve_of(params):
    return {epoch: row_of(params)[f"epoch {epoch}"] for epoch in SCORED}


def search(overrides, finalists, seed):
    """The test score of the confirmed winner, and the epochs that the search trained."""
    study = load_study(
        "paper", [f"trial.train.epochs={EPOCHS}", f"search.seed={seed}", "search.proxy=null", *overrides]
    )
    trials = list(islice(replayed_trials(study.updated(space=GRID), curve_of), TRIALS))
    winner = max(ranking.ranked(trials)[:finalists], key=lambda trial: curve_of(trial.params)[EPOCHS])
    return row_of(winner.params)["test"], sum(len(trial.curve) for trial in trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = range(parser.parse_args().seeds)

    final = table[f"epoch {EPOCHS}"]
    print(f"Test scores: best {table['test'].max():.2f}, mean {table['test'].mean():.2f}.")
    for column in table.columns.drop(final.name):
        print(f"Rank correlation of {column} with {final.name}: {spearmanr(table[column], final)[0]:.2f}")

    print("| Search | Finalists | Epochs searched | Winner's test score | Against the first row |")
    reference = None
    for name, overrides, finalists in SEARCHES:
        scores, epochs = np.array([search(overrides, finalists, seed) for seed in seeds]).T
        reference = scores if reference is None else reference
        gain = f"{np.mean(scores - reference):+.2f} ± {1.96 * sem(scores - reference):.2f}"
        print(f"| {name} | {finalists} | {epochs.mean():.0f} | {scores.mean():.2f} | {gain} |", flush=True)


if __name__ == "__main__":
    main()

"""Does the 95% interval cover the truth? A seeded simulation in which the truth is known.

Images are Gaussian points around their class's centre, with a shift shared by their group. Two arms see them
through partly different noise, each training seed scales that noise by its own luck, and nearest prototypes
label the queries. The true difference is the mean over all runs, each with a new pool, episodes and seeds.

python benchmarks/coverage.py [--runs 400]
"""

import argparse

import numpy as np

from cdcls.data.episodes import sample_episodes, unbalanced
from cdcls.fewshot import Cell, paired_interval

CLASSES, WIDTH, SEEDS, EPISODES = 8, 8, 3, 300
SCENARIOS = {
    "images dominate": {"per_class": 20, "luck": 0.005},
    "seeds dominate": {"per_class": 100, "luck": 0.1},
    "both arms share most of a seed's luck": {"per_class": 20, "luck": 0.005, "shared_luck": 0.1},
    "groups of four": {"per_class": 40, "luck": 0.01, "group": 4},
    "two targets and two shots": {"per_class": 24, "luck": 0.01, "targets": 2, "shots": (1, 5)},
    "uneven queries": {"per_class": 40, "luck": 0.01, "uneven": True},
    "all at once": {"per_class": 40, "luck": 0.04, "group": 4, "targets": 2, "shots": (1, 5)},
}


def outcomes(features, episodes, labels):
    prototypes, queries = features[episodes.support].mean(2), features[episodes.query]
    closeness = queries @ prototypes[:, None].mT - (prototypes**2).sum(-1)[:, None, None] / 2
    return closeness.argmax(-1) == episodes.answers(labels)


def one_run(rng, advantage, per_class, luck, shared_luck=0, group=1, targets=1, shots=(5,), uneven=False):
    labels, groups = np.arange(CLASSES * per_class) // per_class, np.arange(CLASSES * per_class) // group
    lucks = luck * rng.normal(size=(2, SEEDS)) + shared_luck * rng.normal(size=SEEDS)
    scales = np.array([[1], [1 - advantage]]) * np.exp(lucks)

    def noise():
        return (rng.normal(size=(len(labels), WIDTH)) + rng.normal(size=(len(labels), WIDTH))[groups]) / np.sqrt(2)

    cells = []
    for target in range(targets):
        centres, shared = np.random.default_rng(target).normal(size=(CLASSES, WIDTH))[labels], noise()
        views = [shared + 0.6 * noise() for _ in scales]
        arms = [
            [centres + scale * (view + 0.05 * noise()) for scale in row]
            for view, row in zip(views, scales, strict=True)
        ]
        drawn = [sample_episodes(labels, 5, shot, 15, EPISODES, int(rng.integers(2**31))) for shot in shots]
        if uneven:
            drawn = [unbalanced(each, labels, int(rng.integers(2**31))) for each in drawn]
        cells.append(
            [
                Cell(each, labels, groups, *(np.array([outcomes(seed, each, labels) for seed in arm]) for arm in arms))
                for each in drawn
            ]
        )
    return paired_interval(cells)[:3]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=400)
runs = parser.parse_args().runs
print("| Scenario | Covered | Equal arms called different | Width ÷ 1.96 true deviations |\n|---|---|---|---|")
for name, scenario in SCENARIOS.items():
    rng = np.random.default_rng(0)
    equal, (difference, low, high) = (
        np.transpose([one_run(rng, advantage, **scenario) for _ in range(runs)]) for advantage in (0, 0.1)
    )
    covered, alarms = (low <= difference.mean()) & (difference.mean() <= high), (equal[1] > 0) | (equal[2] < 0)
    width = (high - difference).mean() / (1.96 * difference.std())
    print(f"| {name} | {covered.mean():.1%} | {alarms.mean():.1%} | {width:.2f} |", flush=True)

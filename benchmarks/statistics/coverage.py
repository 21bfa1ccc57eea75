"""Does the 95% interval cover the truth, also when seeds are added? A seeded simulation in which the truth is known.

Images are Gaussian points around their class's centre, with a shift shared by their group. Two arms see them
through partly different noise, each training seed scales that noise by its own luck, and nearest prototypes
label the queries. A seed has the same luck on the selection images, which decide on more seeds, and on the test images.
With `finalists`, one arm is the best of several equal ones on the selection images. It is tested even if it loses.
The true difference is the mean over all runs, each with new pools, episodes and seeds, of that between the first seeds.
With `--best-of`, so many checkpoints compete on the selection images instead, and the best is tested. Its true accuracy
is its mean on many new pools.

python -m benchmarks.statistics.coverage [--runs 600] [--seeds 3] [--max-seeds 9]
python -m benchmarks.statistics.coverage --best-of 50
"""

import argparse
from functools import cache
from typing import NamedTuple

import numpy as np

from cdcls.data.episodes import sample_episodes, unbalanced
from cdcls.fewshot import PairedOutcomes, paired_interval
from cdcls.fewshot.intervals import Outcomes, accuracy_interval, wants_seeds

CLASSES, WIDTH, EPISODES = 8, 8, 300
ADVANTAGE = 0.2  # in the logarithm of the noise, like luck
SCENARIOS = {
    "images dominate": {"per_class": 20, "luck": 0.005},
    "seeds dominate": {"per_class": 200, "luck": ADVANTAGE / 2},
    "one arm has all the luck": {"per_class": 100, "luck": (0.002, 0.1)},
    "against an untrained control": {"per_class": 100, "luck": (0, 0.05)},
    "both arms share most of a seed's luck": {"per_class": 20, "luck": 0.005, "shared_luck": 0.1},
    "groups of four": {"per_class": 40, "luck": 0.01, "group": 4},
    "six groups a class": {"per_class": 48, "luck": 0.01, "group": 8},
    "two targets and two shots": {"per_class": 24, "luck": 0.01, "targets": 2, "shots": (1, 5)},
    "uneven queries": {"per_class": 40, "luck": 0.01, "uneven": True},
    "all at once": {"per_class": 40, "luck": 0.04, "group": 4, "targets": 2, "shots": (1, 5)},
    "the best of two finalists": {"per_class": 100, "luck": ADVANTAGE / 2, "finalists": 2},
    "the best of two, behind the control": {"per_class": 100, "luck": ADVANTAGE / 2, "finalists": 2, "sign": -1},
}
BEST_OF_POOLS = {
    "20 a class": {"per_class": 20},
    "100 a class": {"per_class": 100},
    "ten groups of four a class": {"per_class": 40, "group": 4},
}


class Figures(NamedTuple):
    covered: float
    alarms: float  # equal arms that are called different
    found: float  # of the arms with an advantage
    seeds: np.ndarray  # the mean number that equal arms get


def outcomes(features, episodes, answers):
    prototypes = features.take(episodes.support, axis=0).mean(2)
    queries = features.take(episodes.query.reshape(EPISODES, -1), axis=0)
    closeness = queries @ prototypes.mT - (prototypes**2).sum(-1)[:, None] / 2
    return closeness.argmax(-1).reshape(answers.shape) == answers


def target_images(rng, target, scales, per_class, group=1, shots=(5,), uneven=False):
    """A new pool. Returns the function from the two arms' numbers of seeds to a cell per shot."""
    labels, groups = np.arange(CLASSES * per_class) // per_class, np.arange(CLASSES * per_class) // group

    def noise():
        return (rng.normal(size=(len(labels), WIDTH)) + rng.normal(size=(len(labels), WIDTH))[groups]) / np.sqrt(2)

    centres, shared = np.random.default_rng(target).normal(size=(CLASSES, WIDTH))[labels], noise()
    views = [shared + 0.6 * noise() for _ in scales]
    apart = groups if group > 1 else None  # a group is in the support or among the queries
    drawn = [sample_episodes(labels, 5, shot, 15, EPISODES, int(rng.integers(2**31)), apart) for shot in shots]
    if uneven:
        drawn = [unbalanced(each, labels, int(rng.integers(2**31)), apart) for each in drawn]
    answers = [each.answers(labels) for each in drawn]

    @cache
    def trained(arm, seed):
        features = centres + scales[arm, seed] * (views[arm] + 0.05 * noise())
        return [outcomes(features, *each) for each in zip(drawn, answers, strict=True)]

    def cells(counts, pair):
        reference, arm = (np.array([trained(arm, seed) for seed in range(counts[arm])]) for arm in pair)
        return [
            PairedOutcomes(each, labels, groups, reference[:, shot], arm[:, shot]) for shot, each in enumerate(drawn)
        ]

    return cells


def add_seeds(select, finalists, seeds, max_seeds):
    """The rule of `search.schedule.verdict`. Arm 0 is the control. Returns each arm's seeds, and the best finalist."""
    counts, others = np.full(1 + finalists, seeds), range(1, 1 + finalists)

    def cells(reference, arm):
        return [each(counts, (reference, arm)) for each in select]

    while True:
        best = max(others, key=lambda arm: np.mean([cell.arm.mean() for each in cells(0, arm) for cell in each]))
        if seeds == max_seeds:
            return counts, best
        more = np.zeros(len(counts), bool)
        more[[0, best]] = wants_seeds(cells(0, best))
        for arm in others:
            if counts[arm] < counts[best]:
                more[arm] = paired_interval(cells(best, arm)).verdict != "worse"
        more &= counts < max_seeds
        if not more.any():
            return counts, best
        counts += more


def one_run(rng, advantage, seeds, max_seeds, luck, shared_luck=0, targets=1, finalists=1, **pool):
    lucks = np.reshape(luck, (-1, 1)) * rng.normal(size=(1 + finalists, max_seeds))
    lucks += shared_luck * rng.normal(size=max_seeds)
    lucks[1:] -= advantage
    select, test = ([target_images(rng, each, np.exp(lucks), **pool) for each in range(targets)] for _ in range(2))
    counts, best = add_seeds(select, finalists, seeds, max_seeds)
    first = [cell.arm.mean() - cell.reference.mean() for each in test for cell in each([seeds, seeds], (0, 1))]
    interval = paired_interval([each(counts, (0, best)) for each in test], max_seeds=max_seeds)
    return 100 * np.mean(first), interval.low, interval.high, counts[0], counts[best]


def simulate(scenario, runs, seeds=3, max_seeds=9):
    rng, scenario = np.random.default_rng(0), dict(scenario)
    sign = scenario.pop("sign", 1)
    (_, low, high, *counts), (first, ahead_low, ahead_high, *_) = (
        np.transpose([one_run(rng, advantage, seeds, max_seeds, **scenario) for _ in range(runs)])
        for advantage in (0, sign * ADVANTAGE)
    )
    covered = (ahead_low <= first.mean()) & (first.mean() <= ahead_high)
    found = ahead_low > 0 if sign > 0 else ahead_high < 0
    return Figures(covered.mean(), ((low > 0) | (high < 0)).mean(), found.mean(), np.mean(counts, axis=1))


def best_of_many(runs, candidates, truth_pools=400, **pool):
    """How often the best model's intervals cover its true accuracy, and its true lead over candidate 0.

    The candidates are the same in all runs, so that each one's truth is computed once.
    """
    rng = np.random.default_rng(0)
    scales = np.exp(0.03 * rng.normal(size=(candidates, 1)))
    scales[0] = np.exp(ADVANTAGE)
    once, covered = np.ones(candidates, int), []

    def accuracies():
        cells = target_images(rng, 0, scales, **pool)
        return np.array([cells(once, (0, arm))[0].arm.mean() for arm in range(candidates)])

    truths = 100 * np.mean([accuracies() for _ in range(truth_pools)], axis=0)
    for _ in range(runs):
        best = accuracies().argmax()
        (cell,) = target_images(rng, 0, scales, **pool)(once, (0, best))
        own = accuracy_interval([[Outcomes(cell.episodes, cell.labels, cell.groups, cell.arm)]])
        lead = paired_interval([[cell]])
        covered.append([own.low <= truths[best] <= own.high, lead.low <= truths[best] - truths[0] <= lead.high])
    return np.mean(covered, axis=0)


def print_best_of_many(runs, candidates):
    print("| Images | Its accuracy is covered | Its lead is covered |\n|---|---|---|")
    for name, pool in BEST_OF_POOLS.items():
        accuracy, lead = best_of_many(runs, candidates, **pool)
        print(f"| {name} | {accuracy:.1%} | {lead:.1%} |", flush=True)


def print_scenarios(names, runs, seeds, max_seeds):
    print("| Scenario | Covered | Equal arms called different | Advantage found | Seeds of equal arms |")
    print("|---|---|---|---|---|")
    for name in names:
        covered, alarms, found, used = simulate(SCENARIOS[name], runs, seeds, max_seeds)
        print(f"| {name} | {covered:.1%} | {alarms:.1%} | {found:.0%} | {used[0]:.1f} and {used[1]:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-seeds", type=int, default=9)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--best-of", type=int)
    arguments = parser.parse_args()
    if arguments.best_of:
        print_best_of_many(arguments.runs, arguments.best_of)
    else:
        print_scenarios(arguments.scenarios, arguments.runs, arguments.seeds, max(arguments.seeds, arguments.max_seeds))

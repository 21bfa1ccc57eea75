"""The ± of each cell in the table of accuracies, from the stored outcome of each test query."""

from statistics import fmean

import numpy as np

from cdcls.errors import InputError
from cdcls.satterthwaite import satterthwaite_half_width
from search.kinds import kind_of
from search.record import Record, Trial
from search.record.arrays import outcome_key, read_arrays
from search.results.tables import Table, accuracy_columns

_FIRST_COLUMN = 2  # of accuracies, after the name and the number of seeds


def with_margins(record: Record, table: Table) -> list[Table]:
    """The table of accuracies with 95% intervals over episodes and seeds.

    If seeds were varied, a second table follows with the customary intervals, which are over episodes alone.
    """
    groups = kind_of(record).tested_groups()
    with_seeds, customary = {}, {}
    for row, trials in enumerate(groups.values()):
        seeds = [_episode_accuracies(record, trial) for trial in trials]
        if not all(seeds):
            continue
        for column, (_, targets, shot) in enumerate(accuracy_columns(record), start=_FIRST_COLUMN):
            keys = [outcome_key(record.manifest.targets, target, shot) for target in targets]
            by_target = [np.array([seed[key] for seed in seeds]) for key in keys]
            if all(each.shape[1] > 1 for each in by_target):
                with_seeds[row, column] = f"{half_width(by_target):.2f}"
                customary[row, column] = f"{half_width([each.mean(0, keepdims=True) for each in by_target]):.2f}"

    limit = "It does not cover the variation between samples of images, so judge a lead by the paired differences."
    if len({row for row, _ in with_seeds}) < len(groups):
        limit += " A row has no interval if it has one episode, or if its files in attempts/ are missing."
    over_episodes = table._replace(margins=customary, note=f"Mean ± the 95% interval over episodes. {limit}")
    if all(len(trials) == 1 for trials in groups.values()):
        return [over_episodes]
    return [
        table._replace(margins=with_seeds, note=f"Mean ± the 95% interval over episodes and seeds. {limit}"),
        over_episodes._replace(title="The same with intervals over episodes alone, as most papers give them"),
    ]


def half_width(by_target: list[np.ndarray]) -> float:
    """The half-width of the 95% interval of the mean over targets. Each has (seeds, episodes) accuracies.

    The variances of episodes and of seeds add up, with Satterthwaite's degrees of freedom.
    """
    seeds, terms = len(by_target[0]), []
    for accuracies in by_target:
        episodes = accuracies.shape[1]
        terms.append((accuracies.mean(0).var(ddof=1) / episodes / len(by_target) ** 2, episodes - 1))
    if seeds > 1:
        means = [fmean(accuracies[seed].mean() for accuracies in by_target) for seed in range(seeds)]
        terms.append((np.var(means, ddof=1) / seeds, seeds - 1))
    return satterthwaite_half_width(terms, 0.05)


def _episode_accuracies(record: Record, trial: Trial) -> dict[str, np.ndarray]:
    """Each test episode's accuracy in percent, by `outcome_key`. It is empty if the trial's file is lost."""
    if not (name := trial.results["test"].outcomes):
        return {}
    try:
        return {key: 100 * outcomes.mean((1, 2)) for key, outcomes in read_arrays(record.file(name)).items()}
    except InputError:  # the rest of the report needs only the record's JSON files
        return {}

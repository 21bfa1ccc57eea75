"""Picking the winner on selection images, and then comparing on test images."""

import time
from collections.abc import Iterator, Mapping, Sequence

from cdcls.fewshot import PairedOutcomes, paired_interval
from search.kinds import kind_of
from search.record import Comparison, Record, Verdict, ranking
from search.schedule.outcomes import OutcomeReader


def decide(record: Record) -> Verdict:
    """A new verdict without its comparisons: who has won, who is tested, and against whom."""
    kind = kind_of(record)
    groups = kind.candidates_to_test()
    winner = ranking.best_group(groups)
    numbers = {name: [trial.number for trial in trials if trial.state == "complete"] for name, trials in groups.items()}
    pairs = kind.pairs_to_compare(groups, winner)
    return Verdict(basis=kind.verdict_key(), time=time.time(), winner=winner, groups=numbers, pairs=pairs)


def seed_cap(record: Record) -> int:
    """The most seeds that a candidate can get, or 0 if their number is fixed. The intervals allow for it."""
    kind = kind_of(record)
    return kind.most_seeds if kind.adds_seeds else 0


def compare(record: Record, verdict: Verdict) -> list[Comparison]:
    """The verdict's comparisons. The overall ones are corrected as one family, and those per target as another."""
    tested = {name: ranking.tested_trials(record, numbers) for name, numbers in verdict.groups.items()}
    tested = {name: [each for each in trials if each.results["test"].outcomes] for name, trials in tested.items()}
    pairs = [pair for pair in verdict.pairs if all(tested.get(name) for name in pair)]
    outcomes = OutcomeReader(record, "test")
    comparisons: list[Comparison] = []
    for name, against in pairs:
        cells = outcomes.paired(tested[name], tested[against])
        overall_level = kind_of(record).confidence_level(len(pairs))
        target_level = kind_of(record).confidence_level(len(pairs) * len(cells))
        comparisons += compare_pair(name, against, cells, seed_cap(record), overall_level, target_level)
    return comparisons


def compare_pair(
    name: str,
    against: str,
    cells: Mapping[str, Sequence[PairedOutcomes]],
    max_seeds: int,
    overall_level: float = 0.95,
    target_level: float = 0.95,
) -> Iterator[Comparison]:
    """The comparison of two groups over all targets, and then on each."""
    for target in [None, *cells]:
        targets, confidence = ([cells[target]], target_level) if target else (list(cells.values()), overall_level)
        interval = paired_interval(targets, confidence, max_seeds)
        described = {"name": name, "against": against, "target": target, "level": confidence}
        yield Comparison(**described, verdict=interval.verdict, **interval._asdict())

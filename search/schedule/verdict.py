"""Picking the winner on selection images, and then comparing on test images."""

import time
from collections.abc import Iterator, Mapping, Sequence

from cdcls.fewshot import Cell, paired_interval
from search.record import Comparison, Record, Trial, Verdict
from search.record.entries import STOCK_CONTROLS
from search.schedule import ranking
from search.schedule.pairing import Pairing


def decide(record: Record) -> Verdict:
    """Who is tested, and against whom."""
    head = record.head
    if head.kind == "search":
        groups = _tested_in_search(record)
        winner = ranking.best_group(groups)
        pairs = _pairs_of_search(record, groups, winner)
    else:
        groups = ranking.arms(record)
        winner, pairs = ranking.best_group(groups), head.study.pairs() if head.study.arms else []
    numbers = {name: [trial.number for trial in trials if trial.state == "complete"] for name, trials in groups.items()}
    return Verdict(basis=ranking.basis(record), time=time.time(), winner=winner, groups=numbers, pairs=pairs)


def _tested_in_search(record: Record) -> dict[str, list[Trial]]:
    """The controls and the best searched finalist, whether it wins or not, each with its seeds."""
    groups, controls = ranking.contestants(record), ranking.of_kind(record, "control")
    if ranking.best_group(groups) is None:  # there was no confirmation, or it failed
        leader = ranking.ranked(ranking.of_kind(record, "search"))[:1]
        groups = {trial.name: [trial] for trial in controls + leader}
    tested = {ranking.best_searched(record, groups), *(control.name for control in controls)}
    return {name: trials for name, trials in groups.items() if name in tested}


def _pairs_of_search(record: Record, groups: dict[str, list[Trial]], winner: str | None) -> list[tuple[str, str]]:
    if winner is None:
        return []
    controls = [control.name for control in ranking.of_kind(record, "control")]
    pairs = [(winner, control) for control in controls if control != winner]
    stock = next(control for control in controls if control in STOCK_CONTROLS)
    if "tuned" in controls and winner not in ("tuned", stock):
        pairs.append(("tuned", stock))  # the share of the gain that needs no training
    searched = ranking.best_searched(record, groups)
    if searched and searched != winner:
        pairs += [(searched, control) for control in controls if control in (winner, "baseline")]
    return pairs


def adds_seeds(record: Record) -> bool:
    head = record.head
    return head.kind != "train" and head.has("select") and head.study.most_seeds > head.study.least_seeds


def seed_cap(record: Record) -> int:
    """The `max_seeds` of the study's intervals."""
    return record.head.study.most_seeds if adds_seeds(record) else 0


def level(record: Record, comparisons: int) -> float:
    """An ablation is corrected for the number of comparisons in a family, by Bonferroni's rule."""
    return 1 - 0.05 / (comparisons if record.head.kind == "ablation" else 1)


def compare(record: Record, verdict: Verdict) -> list[Comparison]:
    """The overall comparisons are one family, and those per target another."""
    tested = {name: ranking.tested_trials(record, numbers) for name, numbers in verdict.groups.items()}
    tested = {name: [each for each in trials if each.results["test"].outcomes] for name, trials in tested.items()}
    pairs = [pair for pair in verdict.pairs if all(tested.get(name) for name in pair)]
    pairing = Pairing(record, "test")
    comparisons: list[Comparison] = []
    for name, against in pairs:
        cells = pairing.cells(tested[name], tested[against])
        levels = level(record, len(pairs)), level(record, len(pairs) * len(cells))
        comparisons += compare_pair(name, against, cells, seed_cap(record), *levels)
    return comparisons


def compare_pair(
    name: str,
    against: str,
    cells: Mapping[str, Sequence[Cell]],
    max_seeds: int,
    overall_level: float = 0.95,
    target_level: float = 0.95,
) -> Iterator[Comparison]:
    """Overall, and then on each target."""
    for target in [None, *cells]:
        targets, confidence = ([cells[target]], target_level) if target else (list(cells.values()), overall_level)
        interval = paired_interval(targets, confidence, max_seeds)
        described = {"name": name, "against": against, "target": target, "level": confidence}
        yield Comparison(**described, verdict=interval.verdict, **interval._asdict())

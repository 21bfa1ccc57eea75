"""Picking the winner on selection images, and then comparing on test images."""

import time

from cdcls.fewshot import paired_interval
from search.record import Comparison, Record, Verdict
from search.record.entries import STOCK_CONTROLS
from search.schedule import ranking
from search.schedule.pairing import Pairing


def decide(record: Record) -> Verdict:
    """Who is tested, and against whom."""
    head, groups = record.head, ranking.contestants(record)
    if head.kind == "search":
        controls = ranking.of_kind(record, "control")
        if ranking.best_group(groups) is None:  # there was no confirmation, or it failed
            leader = ranking.ranked(ranking.of_kind(record, "search"))[:1]
            groups = {trial.name: [trial] for trial in controls + leader}
        winner = ranking.best_group(groups)
        pairs = [(winner, control.name) for control in controls if winner and control.name != winner]
        stock = next(control.name for control in controls if control.name in STOCK_CONTROLS)
        if any(control.name == "tuned" for control in controls) and winner not in ("tuned", stock):
            pairs.append(("tuned", stock))  # the share of the gain that needs no training
        tested = {winner, *(control.name for control in controls)}
        groups = {name: trials for name, trials in groups.items() if name in tested}
    else:
        winner, pairs = ranking.best_group(groups), head.study.pairs() if head.study.arms else []
    numbers = {name: [trial.number for trial in trials if trial.state == "complete"] for name, trials in groups.items()}
    return Verdict(basis=ranking.basis(record), time=time.time(), winner=winner, groups=numbers, pairs=pairs)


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
    pairing, comparisons = Pairing(record, "test"), []
    for name, against in pairs:
        cells = pairing.cells(tested[name], tested[against])
        for target in [None, *cells]:
            corrected = level(record, len(pairs) * (len(cells) if target else 1))
            interval = paired_interval([cells[target]] if target else list(cells.values()), corrected, seed_cap(record))
            described = {"name": name, "against": against, "target": target, "level": corrected}
            comparisons.append(Comparison(**described, verdict=interval.verdict, **interval._asdict()))
    return comparisons

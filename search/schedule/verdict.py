"""Picking the winner on selection images, and then comparing on test images."""

import time
from functools import cache

import numpy as np

from cdcls.fewshot import Cell, Episodes, evaluation_episodes, paired_interval
from search.record import Comparison, Record, Verdict
from search.record.arrays import outcome_key, read_arrays
from search.record.entries import STOCK_CONTROLS
from search.record.folder import target_path
from search.schedule import ranking


def decide(record: Record) -> Verdict:
    """Who is tested, and against whom."""
    head = record.head
    if head.kind == "search":
        groups = {trial.name: ranking.seeds_of(record, trial) for trial in ranking.finalists(record)}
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
        groups = ranking.arms(record)
        winner, pairs = ranking.best_group(groups), head.study.pairs()
    numbers = {name: [trial.number for trial in trials if trial.state == "complete"] for name, trials in groups.items()}
    return Verdict(basis=ranking.basis(record), time=time.time(), winner=winner, groups=numbers, pairs=pairs)


def compare(record: Record, verdict: Verdict) -> list[Comparison]:
    head, evaluation = record.head, record.head.study.evaluation
    names = [name for name, facts in head.targets.items() if "test" in facts.parts]
    tested = {name: ranking.tested_trials(record, numbers) for name, numbers in verdict.groups.items()}
    pairs = [pair for pair in verdict.pairs if all(tested.get(name) for name in pair)]

    @cache
    def pool(target: str, shot: int) -> tuple[Episodes, np.ndarray, np.ndarray]:
        split = read_arrays(target_path(record.folder, head, target))
        labels, units = split["labels"][split["test"]], split["units"][split["test"]]
        return evaluation_episodes(evaluation, shot, labels, units), labels, units

    def cell(sides: list[list[dict[str, np.ndarray]]], target: str, shot: int) -> Cell:
        arm, reference = (np.stack([seed[outcome_key(head.targets, target, shot)] for seed in side]) for side in sides)
        shared = min(arm.shape[1], reference.shape[1])  # finetuning runs fewer episodes
        episodes, labels, units = pool(target, shot)
        return Cell(episodes.first(shared), labels, units, reference[:, :shared], arm[:, :shared])

    comparisons = []
    for pair in pairs:
        sides = [[read_arrays(record.file(trial.results["test"].outcomes)) for trial in tested[name]] for name in pair]
        cells = {target: [cell(sides, target, shot) for shot in evaluation.shots] for target in names}
        for target in [None, *names]:
            # Bonferroni, for the overall comparisons of an ablation and for those per target as two families.
            family = len(pairs) * (len(names) if target else 1) if head.kind == "ablation" else 1
            level = 1 - 0.05 / family
            interval = paired_interval([cells[target]] if target else list(cells.values()), level)
            described = {"name": pair[0], "against": pair[1], "target": target, "level": level}
            comparisons.append(Comparison(**described, verdict=interval.verdict, **interval._asdict()))
    return comparisons

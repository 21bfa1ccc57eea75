"""Trials' stored outcomes, side by side on the episodes that they met."""

import numpy as np

from cdcls.fewshot import Cell, Episodes, evaluation_episodes
from cdcls.settings import Part
from search.record import Record, Trial
from search.record.arrays import outcome_key, read_arrays
from search.record.folder import target_path


class Pairing:
    def __init__(self, record: Record, part: Part) -> None:
        self.record, self.part, head = record, part, record.head
        self.targets = [name for name, facts in head.targets.items() if part in facts.parts]
        self._pools: dict[tuple[str, int], tuple[Episodes, np.ndarray, np.ndarray]] = {}
        for target in self.targets:
            split = read_arrays(target_path(record.folder, head, target))
            labels, units = split["labels"][split[part]], split["units"][split[part]]
            for shot in head.study.evaluation.shots:
                episodes = evaluation_episodes(head.study.evaluation, shot, labels, units)
                self._pools[target, shot] = episodes, labels, units

    def cells(self, arm: list[Trial], reference: list[Trial]) -> dict[str, list[Cell]]:
        """Target → a cell per shot. Each side has a trial per seed."""
        sides = [[self._outcomes(trial) for trial in side] for side in (arm, reference)]
        cells: dict[str, list[Cell]] = {target: [] for target in self.targets}
        for (target, shot), (episodes, labels, units) in self._pools.items():
            key = outcome_key(self.record.head.targets, target, shot)
            ours, theirs = (np.stack([seed[key] for seed in side]) for side in sides)
            shared = min(ours.shape[1], theirs.shape[1])  # finetuning runs fewer episodes
            cells[target].append(Cell(episodes.first(shared), labels, units, theirs[:, :shared], ours[:, :shared]))
        return cells

    def _outcomes(self, trial: Trial) -> dict[str, np.ndarray]:
        name = trial.results[self.part].outcomes
        assert name
        return read_arrays(self.record.file(name))

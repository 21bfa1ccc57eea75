"""Reading whether trials labelled each query rightly, paired episode by episode for a comparison."""

import numpy as np

from cdcls.fewshot import Episodes, PairedOutcomes, evaluation_episodes
from cdcls.settings import Part
from search.record import Record, Trial
from search.record.arrays import outcome_key, read_arrays
from search.record.folder import target_path


class OutcomeReader:
    def __init__(self, record: Record, part: Part) -> None:
        self.record, self.part, manifest = record, part, record.manifest
        self.targets = [name for name, info in manifest.targets.items() if part in info.parts]
        self._pools: dict[tuple[str, int], tuple[Episodes, np.ndarray, np.ndarray]] = {}
        for target in self.targets:
            split = read_arrays(target_path(record.folder, manifest, target))
            labels, units = split["labels"][split[part]], split["units"][split[part]]
            for shot in manifest.study.evaluation.shots:
                episodes = evaluation_episodes(manifest.study.evaluation, shot, labels, units)
                self._pools[target, shot] = episodes, labels, units

    def paired(self, arm: list[Trial], reference: list[Trial]) -> dict[str, list[PairedOutcomes]]:
        """For each target, the paired outcomes of each shot. Each side has a trial per seed."""
        sides = [[self._outcomes(trial) for trial in side] for side in (arm, reference)]
        cells: dict[str, list[PairedOutcomes]] = {target: [] for target in self.targets}
        for (target, shot), (episodes, labels, units) in self._pools.items():
            key = outcome_key(self.record.manifest.targets, target, shot)
            ours, theirs = (np.stack([seed[key] for seed in side]) for side in sides)
            cells[target].append(PairedOutcomes(episodes, labels, units, theirs, ours))
        return cells

    def _outcomes(self, trial: Trial) -> dict[str, np.ndarray]:
        name = trial.results[self.part].outcomes
        assert name
        return read_arrays(self.record.file(name))

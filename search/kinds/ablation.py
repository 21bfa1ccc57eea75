"""An ablation: every named arm is trained with several seeds, and the arms are compared on the test images."""

import logging
import math
from collections.abc import Set
from typing import Any

from cdcls.errors import InputError
from cdcls.settings import Part, TrialSettings
from search.kinds.base import Candidates, Pair, StudyKind
from search.kinds.requests import TrialRequest, reseeded, tuning_grid
from search.record import Record, Trial, ranking
from search.study import Study

log = logging.getLogger(__name__)


MOST_TRIALS = 10_000  # they are all recorded at the start


class Ablation(StudyKind):
    name, command = "ablation", "ablate"
    unused_keys = {"space", "confirm"}
    keeps_optimizer = False
    corrects_for_comparisons = True

    @classmethod
    def prepare(cls, study: Study, previous: Record | None) -> Study:
        if not study.arms:
            raise InputError("kind is ablation, but the study has no `arms`. Give it some, or remove `kind`.")
        count = len(study.arms) * study.most_seeds
        already_recorded = len(previous.trials) if previous else 0
        if count > max(MOST_TRIALS, already_recorded):
            raise InputError(
                f"arms: {len(study.arms):,} arms with {study.most_seeds} seeds are {count:,} trials, and an ablation "
                f"has at most {MOST_TRIALS:,}. Lower seeds or max_seeds, or search among the arms with `space`."
            )
        return study

    @classmethod
    def check_targets(cls, study: Study, parts: Set[Part]) -> None:
        if "test" not in parts:
            raise InputError(
                "targets: An ablation reports on test images, and no target has any. Give one the role split or test."
            )
        if "select" not in parts and study.most_seeds > study.seeds:
            log.warning(
                "max_seeds adds no seeds, because it decides on selection images, and no target has any. Give a "
                "target `role: split`, or raise `seeds`."
            )

    @classmethod
    def fixed_settings(cls, study: Study) -> dict[str, TrialSettings]:
        return {f"arms.{name}": study.arm_settings(name) for name in study.arms}

    def opening_trials(self) -> list[TrialRequest]:
        """Every arm's first seed, then every arm's second, so that a study that is cut short has all arms."""
        arms = [self._arm_seeds(name, self.least_seeds) for name in self.study.arms]
        return [seeds[index] for index in range(self.least_seeds) for seeds in arms if index < len(seeds)]

    def _arm_seeds(self, name: str, count: int) -> list[TrialRequest]:
        settings, params = self.study.arm_settings(name), self.study.arm_values(name)
        tune = tuning_grid(self.study, settings, params)
        seeds = reseeded(self.manifest, settings, 0, count)
        return [TrialRequest(name, "arm", each, params=params, tune=tune) for each in seeds]

    def candidates(self) -> Candidates:
        """Each arm of the study as it is now, with the seeds that it asks for."""
        trials, groups = ranking.trials_of_kind(self.record, "arm"), {}
        for name, arm in self.study.arms.items():
            first = int(arm.get("train.seed", self.study.trial.train.seed))
            by_index = {(trial.settings.train.seed - first) % 2**31: trial for trial in trials if trial.name == name}
            groups[name] = [by_index[index] for index in range(self.most_seeds) if index in by_index]
        return groups

    @property
    def least_seeds(self) -> int:
        return self.study.seeds

    @property
    def most_seeds(self) -> int:
        return self.study.most_seeds

    def seeds_for(self, first: Trial, count: int) -> list[TrialRequest]:
        return self._arm_seeds(first.name, count)

    def pairs_to_compare(self, groups: Candidates, winner: str | None) -> list[Pair]:
        return self.study.pairs()

    def verdict_inputs(self) -> list[Any]:
        study = self.study
        return [study.pairs(), [study.seeds, study.max_seeds] if study.max_seeds else study.seeds]


# An ablation of a search's axes: each is varied alone, and its best value is compared with its worst.


class Axes(Ablation):
    """An arm belongs to the last setting that it gives. Any before it are those under which that one has an effect."""

    name = "axes"

    def axes(self) -> dict[str, dict[str, Any]]:
        axes: dict[str, dict[str, Any]] = {}
        for arm in self.study.arms:
            for setting, value in list(self.study.arm_values(arm).items())[-1:]:
                axes.setdefault(setting, {})[arm] = value
        return axes

    def pairs_to_compare(self, groups: Candidates, winner: str | None) -> list[Pair]:
        """The best and the worst value of each axis, by the selection images."""
        pairs = []
        for arms in self.axes().values():
            scores = {arm: score for arm in arms if (score := ranking.mean_score(groups[arm])) is not None}
            if len(scores) > 1:
                best, *_, worst = sorted(scores, key=lambda arm: -scores[arm])
                pairs.append((best, worst))
        return pairs

    def family_size(self, name: str, pairs: int) -> int:
        """Every pair of the axis's values could have been the one, and a seed takes its luck to the test images."""
        return next(math.comb(len(arms), 2) for arms in self.axes().values() if name in arms)

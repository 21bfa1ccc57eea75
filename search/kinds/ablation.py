"""An ablation: every named arm is trained with several seeds, and the arms are compared on the test images."""

import logging
from collections.abc import Set
from typing import Any

from cdcls.errors import InputError, counted
from cdcls.settings import Part, TrialSettings
from search.design.requests import TrialRequest, reseeded, tuning_grid
from search.design.work import Work
from search.kinds.base import Candidates, Pair, StudyKind
from search.record import Record, Trial, ranking
from search.study import Study
from search.wording.ablation_answer import ablation_answer
from search.wording.labels import seeds_text
from search.wording.next_steps import NextStep, resume_command
from search.wording.sentences import uneven_sentences
from search.wording.undecided import seeds_to_settle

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
        return self._seed_by_seed(self.least_seeds)

    def _seed_by_seed(self, count: int) -> list[TrialRequest]:
        """Every arm's first seed, then every arm's second, so that a study that is cut short has all arms."""
        arms = [self._arm_seeds(name, count) for name in self.study.arms]
        return [seeds[index] for index in range(count) for seeds in arms if index < len(seeds)]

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

    def stages(self, seeds: int) -> dict[str, Work]:
        return self._stages_of(self._seed_by_seed(seeds))

    def pairs_to_compare(self, groups: Candidates, winner: str | None) -> list[Pair]:
        return self.study.pairs()

    def verdict_inputs(self) -> list[Any]:
        study = self.study
        return [study.pairs(), [study.seeds, study.max_seeds] if study.max_seeds else study.seeds]

    def answer(self) -> list[str]:
        verdict, trials = self.current_verdict(), self.record.trials
        if verdict is None or verdict.comparisons is None:
            ended = sum(not trial.unfinished for trial in trials)
            return [f"{ended} of {counted(len(trials), 'trial')} have ended, and no arms have been compared yet."]
        seeds = seeds_text(self.least_seeds, max(map(len, self.candidates().values())))
        return ablation_answer(self.record, verdict, seeds) + uneven_sentences(
            ranking.trials_of_kind(self.record, "arm")
        )

    def next_steps(self) -> list[NextStep]:
        verdict, command = self.current_verdict(), resume_command(self.record, self.command)
        if verdict is None or not self.manifest.source:
            return []
        if self.most_seeds == 1:
            return [NextStep("To see whether the result holds for other seeds:", f"{command} --set seeds=3")]
        seeds = max(map(len, verdict.groups.values()))
        needed = [seeds_to_settle(each, seeds) for each in verdict.overall if each.is_open]
        if fewest := min(filter(None, needed), default=None):
            return [
                NextStep("To add the seeds that may settle an undecided comparison:", f"{command} --set seeds={fewest}")
            ]
        return []

    def design_lines(self) -> list[str]:
        return [f"Arms:       {', '.join(self.study.arms)}; {seeds_text(self.least_seeds, self.most_seeds)} each"]

    def _reported(self) -> Candidates:
        return self.candidates()  # also before the verdict, with the arms that an earlier one tested

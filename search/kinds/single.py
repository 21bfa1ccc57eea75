"""A single training with the study's fixed settings: `cdcls train`."""

from search.kinds.base import Candidates, StudyKind
from search.kinds.requests import TrialRequest, tuning_grid
from search.record import Record, ranking
from search.study import Study


class SingleTraining(StudyKind):
    name = command = "train"
    needs_ray = False

    @classmethod
    def prepare(cls, study: Study, previous: Record | None) -> Study:
        return study.without_variation()

    def opening_trials(self) -> list[TrialRequest]:
        settings = self.study.trial
        tune = tuning_grid(self.study, settings)
        # It is recorded as an ablation's arm is: with fixed settings, and never stopped early.
        return [TrialRequest("trial", "arm", settings, tune=tune, clusters=self._given_clusters())]

    def _given_clusters(self) -> list[int] | None:
        """The study's own `clusters`, unless they are for other classes or another number of domains."""
        given, count = list(self.study.clusters or ()), self.study.trial.clusters_needed(self.manifest.classes)
        fits = count and len(given) == self.manifest.classes and set(given) == set(range(count))
        return given if fits else None

    def candidates(self) -> Candidates:
        return {"trial": ranking.trials_of_kind(self.record, "arm")[-1:]}

    @property
    def needs_verdict(self) -> bool:
        return self.study.test

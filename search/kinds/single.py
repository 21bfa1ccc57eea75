"""A single training with the study's fixed settings: `cdcls train`."""

from search.design.requests import TrialRequest, tuning_grid
from search.kinds.base import Candidates, StudyKind
from search.record import Record, ranking
from search.study import Study
from search.wording.labels import settings_text
from search.wording.next_steps import NextStep, resume_command
from search.wording.sentences import tuned_values, uneven_sentences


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

    def answer(self) -> list[str]:
        trial = self.best_trial()
        if trial is None:
            return ["No trial has completed."]
        text = f"The model's accuracy is {trial.score:.2f}% on the selection images"
        if "test" in trial.results:
            text += f" and {trial.results['test'].score:.2f}% on the test images"
        limit = "This is one training with one seed, and it is compared with no other."
        if tuned := tuned_values(trial):
            limit += f" Tuning chose its features and head on the selection images: {settings_text(tuned)}."
        return [f"{text}.", limit, *uneven_sentences([trial])]

    def next_steps(self) -> list[NextStep]:
        if self.study.test or not self.manifest.has("test"):
            return []
        return [NextStep("To score it on the test images too:", f"{resume_command(self.record, self.command)} --test")]

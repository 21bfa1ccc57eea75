"""A search: controls, then the sampler's trials, then fresh seeds for the finalists, then the test."""

import logging
from collections.abc import Iterator
from itertools import chain, product
from typing import Any

from cdcls.adapt import episode_count
from cdcls.settings import AFTER_TRAINING, TrialSettings
from search.design.controls import controls
from search.design.keys import identity
from search.design.requests import FRESH_SEEDS, TrialRequest, reseeded, tuning_grid
from search.design.work import Work, typical_trial, work_of, work_on_one_model, work_with_pruning
from search.kinds.base import Groups, Pair, StudyKind
from search.record import Trial, ranking
from search.record.entries import STOCK_CONTROLS
from search.study import Study
from search.study.space import extremes, size
from search.wording.labels import axis_text, seeds_text, value_text
from search.wording.search_answer import search_answer

log = logging.getLogger(__name__)


class Search(StudyKind):
    name = command = "search"
    trial_kind = "search"

    @classmethod
    def with_comparable_episodes(cls, study: Study) -> Study:
        episodes = min(episode_count(study.evaluation, adapt) for adapt in study.adaptations())
        if episodes < study.evaluation.episodes:
            log.warning("Trials may train a token, so all are scored on evaluation.finetune_episodes: %d.", episodes)
        return study.updated(evaluation=study.evaluation.replace({"episodes": episodes}))

    @classmethod
    def derived_settings(cls, study: Study, as_exported: dict[str, Any]) -> Iterator[tuple[str, TrialSettings]]:
        for name, settings in controls(study, as_exported).items():
            yield f"the {name} control", settings
        for point in study.first_points():
            yield "search.first", study.trial.replace(point)
        backbones = {name: extremes(axis) for name, axis in study.space.items() if name.startswith("backbone.")}
        for values in product(*backbones.values()):
            on_backbone = study.trial.replace(dict(zip(backbones, values, strict=True)))
            for name, axis in study.space.items():
                for value in extremes(axis):
                    yield f"space.{name}", on_backbone.replace({name: value})

    def opening_trials(self) -> list[TrialRequest]:
        return self._controls() + self._first_points()

    def _controls(self) -> list[TrialRequest]:
        requests = []
        for name, settings in controls(self.study, self.manifest.as_exported).items():
            tune = {} if name in STOCK_CONTROLS else tuning_grid(self.study, settings)
            requests.append(TrialRequest(name, "control", settings, tune=tune))
        return requests

    def _first_points(self) -> list[TrialRequest]:
        """The distinct points of `search.first`."""
        distinct = {}
        for settings in map(self.study.trial.replace, self.study.first_points()):
            tune = tuning_grid(self.study, settings)
            key = identity(self.manifest, settings, tune)
            distinct[key] = TrialRequest("", "search", settings, tune=tune, identity=key)
        return list(distinct.values())

    def has_trials_to_suggest(self) -> bool:
        if len(ranking.of_kind(self.record, "search")) >= self.study.search.trials:
            return False
        return self.manifest.exhausted != ranking.space_digest(self.record)

    def rungs(self) -> list[int]:
        return self.study.rungs()

    def clustering_baseline(self, clustered: TrialSettings) -> TrialSettings:
        """The one clustering baseline that a search has, whatever a trial's backbone and seed are."""
        return self._as_clustering_baseline(self.study.trial, clustered)

    def _finalists(self) -> list[Trial]:
        """The trials to confirm, the controls among them."""
        count = self.study.confirm.finalists
        if not count:
            return []
        complete = [trial for trial in ranking.of_kind(self.record, "control") if trial.state == "complete"]
        return complete + ranking.ranked(ranking.of_kind(self.record, "search"))[:count]

    def confirmations(self) -> list[TrialRequest]:
        return [request for trial in self._finalists() for request in self.seeds_for(trial, self.least_seeds)]

    def candidates(self) -> Groups:
        return {trial.name: ranking.seeds_of(self.record, trial) for trial in self._finalists()}

    @property
    def least_seeds(self) -> int:
        return self.study.confirm.seeds

    @property
    def most_seeds(self) -> int:
        return self.study.confirm.most_seeds

    def seeds_for(self, first: Trial, count: int) -> list[TrialRequest]:
        finalist = ranking.original(self.record, first)
        return [
            TrialRequest(finalist.name, "confirm", each, finalist.number, finalist.params, clusters=finalist.clusters)
            for each in reseeded(self.manifest, finalist.settings, FRESH_SEEDS, count)
        ]

    def main_candidate(self) -> str | None:
        """The best searched finalist. Two controls get no seeds to settle their own order."""
        return ranking.best_searched(self.record, self.candidates())

    def _stages(self, seeds: int) -> dict[str, Work]:
        """The work of each stage, with searched settings at their defaults and pruning at its average rate."""
        manifest, study, of_controls = self.manifest, self.study, self._controls()
        typical, trials = typical_trial(manifest), min(study.search.trials, size(study.space))
        one_model = all(name.startswith(AFTER_TRAINING) for name in study.space)
        stages = {"controls": work_of(manifest, of_controls, "select")}
        if one_model:
            stages["search"] = work_on_one_model(manifest, typical, of_controls, trials)
        else:
            stages["search"] = work_with_pruning(manifest, typical, trials)

        count = seeds if study.confirm.finalists else 1
        groups = [
            [TrialRequest("", "confirm", each) for each in reseeded(manifest, request.settings, FRESH_SEEDS, count)]
            for request in [typical, *of_controls]
        ]
        if study.confirm.finalists:
            trained = [[each for each in group if each.settings.train.epochs] for group in groups]
            of_a_finalist, *others = (work_of(manifest, group, "select") for group in trained)
            stages["confirmation"] = sum(others, of_a_finalist * min(study.confirm.finalists, trials))
        if one_model and not study.tune:  # then all share their features
            groups = [list(chain(*groups))]
        stages["test"] = sum((work_of(manifest, group, "test", train=False) for group in groups), Work())
        return stages

    def groups_to_test(self) -> Groups:
        """The controls, and the best searched finalist whether it wins or not."""
        groups, of_controls = self.candidates(), ranking.of_kind(self.record, "control")
        if ranking.best_group(groups) is None:  # there was no confirmation, or it failed
            best = ranking.ranked(ranking.of_kind(self.record, "search"))[:1]
            groups = {trial.name: [trial] for trial in of_controls + best}
        tested = {ranking.best_searched(self.record, groups), *(control.name for control in of_controls)}
        return {name: trials for name, trials in groups.items() if name in tested}

    def pairs_to_compare(self, groups: Groups, winner: str | None) -> list[Pair]:
        if winner is None:
            return []
        names = [control.name for control in ranking.of_kind(self.record, "control")]
        pairs = [(winner, control) for control in names if control != winner]
        stock = next(control for control in names if control in STOCK_CONTROLS)
        if "tuned" in names and winner not in ("tuned", stock):
            pairs.append(("tuned", stock))  # the share of the gain that needs no training
        searched = ranking.best_searched(self.record, groups)
        if searched and searched != winner:
            pairs += [(searched, control) for control in names if control in (winner, "baseline")]
        return pairs

    def _best_so_far(self) -> list[Trial]:
        return ranking.ranked(ranking.of_kind(self.record, "control") + ranking.of_kind(self.record, "search"))[:1]

    def answer(self) -> list[str]:
        best = self.best_trial()
        return search_answer(self.record, best, self.current_verdict()) if best else ["No trial has completed."]

    def cautions(self) -> list[str]:
        if self.manifest.has("test"):
            return []
        return ["No target has test images, so nothing checks the winner. Its score is flattered by its selection."]

    def design_lines(self) -> list[str]:
        study = self.study
        stopping = f"stopped early at epochs {self.rungs()}" if self.rungs() else "not stopped early"
        lines = [
            f"Controls:   {', '.join(request.name for request in self._controls())}",
            f"Search:     {study.search.trials} trials by {study.search.sampler}, {stopping}",
        ]
        for name, axis in study.space.items():
            lines.append(f"  {name}: {axis_text(axis)}")
            for key, values in study.when.get(name, {}).items():
                lines[-1] += f"; when {key} is {' or '.join(map(value_text, values))}"
        seeds = seeds_text(self.least_seeds, self.most_seeds)
        return [*lines, f"Confirm:    {study.confirm.finalists} finalists, {seeds}"]

    def expected_trials(self) -> int:
        return self.study.search.trials

    def leaderboard_settings(self) -> list[str]:
        return list(self.study.space)

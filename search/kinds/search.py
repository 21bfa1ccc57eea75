"""A search: controls, then the sampler's trials, then fresh seeds for the finalists, then the test."""

import logging
import sys
from collections.abc import Iterator
from itertools import chain, product
from typing import Any

from cdcls.adapt import episode_count
from cdcls.errors import InputError
from cdcls.settings import AFTER_TRAINING, TrialSettings
from search.design.controls import controls
from search.design.keys import identity
from search.design.requests import FRESH_SEEDS, TrialRequest, reseeded, tuning_grid
from search.design.work import Work, typical_trial, work_at_rungs, work_of, work_on_one_model, work_with_pruning
from search.kinds.base import Candidates, Pair, StudyKind
from search.record import Record, Trial, ranking
from search.record.entries import UNTUNED_CONTROLS
from search.study import Study
from search.study.space import extremes, size
from search.wording.early_scores import early_score_cautions
from search.wording.labels import axis_text, params_text, seeds_text, value_text
from search.wording.next_steps import NextStep, folder_text, new_folder_text, resume_command
from search.wording.search_answer import search_answer

log = logging.getLogger(__name__)


class Search(StudyKind):
    name = command = "search"
    trial_kind = "search"

    @classmethod
    def prepare(cls, study: Study, previous: Record | None) -> Study:
        if study.arms:
            raise InputError("kind is search, but the study has `arms`. Remove one of the two.")
        return study

    @classmethod
    def with_comparable_episodes(cls, study: Study) -> Study:
        episodes = min(episode_count(study.evaluation, adapt) for adapt in study.adaptations())
        if episodes < study.evaluation.episodes:
            log.warning(
                "Some trials' heads train a token in every episode, which is slow. So that scores compare, all "
                "trials are scored on only %d episodes. For more, raise evaluation.finetune_episodes.",
                episodes,
            )
        return study.updated(evaluation=study.evaluation.replace({"episodes": episodes}))

    @classmethod
    def derived_settings(cls, study: Study, as_exported: dict[str, Any]) -> Iterator[tuple[str, TrialSettings]]:
        for name, settings in controls(study, as_exported).items():
            yield f"the {name} control", settings
        if study.search.proxy:
            yield "search.proxy", study.searched_trial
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
        for name, settings in controls(self.study, self.manifest.as_exported, proxy=True).items():
            tune = {} if name in UNTUNED_CONTROLS else tuning_grid(self.study, settings)
            requests.append(TrialRequest(name, "control", settings, tune=tune))
        return requests

    def _first_points(self) -> list[TrialRequest]:
        """The distinct points of `search.first`."""
        distinct = {}
        for settings in map(self.study.searched_trial.replace, self.study.first_points()):
            tune = tuning_grid(self.study, settings)
            key = identity(self.manifest, settings, tune)
            distinct[key] = TrialRequest("", "search", settings, tune=tune, identity=key)
        return list(distinct.values())

    def has_trials_to_suggest(self) -> bool:
        if len(self._searched()) >= self.study.search.trials or self.manifest.cuts.search_ended:
            return False
        return self.manifest.exhausted != ranking.space_digest(self.record)

    def rungs(self) -> list[int]:
        return self.study.rungs()

    def clustering_baseline(self, clustered: TrialSettings) -> TrialSettings:
        """The one clustering baseline that a search has, whatever a trial's backbone and seed are."""
        return self._as_clustering_baseline(self.study.searched_trial, clustered)

    def _finalists(self) -> list[Trial]:
        """The trials to confirm, the controls among them."""
        count = min(self.study.confirm.finalists, self.manifest.cuts.finalists or sys.maxsize)
        if not count:
            return []
        complete = [trial for trial in ranking.trials_of_kind(self.record, "control") if trial.state == "complete"]
        return complete + ranking.ranked(self._searched())[:count]

    def confirmations(self) -> list[TrialRequest]:
        return [request for trial in self._finalists() for request in self.seeds_for(trial, self.least_seeds)]

    def early_confirmations(self) -> list[TrialRequest]:
        """Under a budget, the controls'. They show what a full training costs while the search can still be cut."""
        if not self.study.search.budget:
            return []
        of_controls = [trial for trial in self._finalists() if trial.kind == "control"]
        return [request for trial in of_controls for request in self.seeds_for(trial, self.least_seeds)]

    def at_full_size(self, trial: Trial) -> TrialSettings:
        if not trial.proxy:
            return trial.settings
        full = controls(self.study, self.manifest.as_exported).get(trial.name, self.study.trial).dotted()
        values = {name: value for name, value in trial.settings.dotted().items() if name not in self.study.search.proxy}
        return TrialSettings().replace(values | {name: full[name] for name in self.study.search.proxy if name in full})

    def expected_confirmations(self, finalists: int, seeds: int) -> list[TrialSettings]:
        if not finalists:
            return []
        expected = []
        for control in ranking.trials_of_kind(self.record, "control"):
            if not ranking.seeds_of(self.record, control) and (control.unfinished or control.state == "complete"):
                expected += reseeded(self.manifest, self.at_full_size(control), FRESH_SEEDS, seeds)
        leaders = [trial for trial in self._finalists() if trial.kind == "search"][:finalists]
        unknown = min(finalists, self.study.search.planned_trials) - len(leaders)
        searching = self.has_trials_to_suggest() or any(each.unfinished for each in self._searched())
        for leader in leaders:
            if searching or not ranking.seeds_of(self.record, leader):
                expected += reseeded(self.manifest, self.at_full_size(leader), FRESH_SEEDS, seeds)
        return expected + [self.study.trial] * (unknown * seeds if searching else 0)

    def expected_tests(self, seeds: int) -> list[TrialSettings]:
        if verdict := self.current_verdict():
            return [trial.settings for trial in ranking.trials_in(self.record, verdict) if "test" not in trial.results]
        groups = [self.study.trial, *controls(self.study, self.manifest.as_exported).values()]
        count = seeds if self.study.confirm.finalists else 1
        return [each for settings in groups for each in reseeded(self.manifest, settings, FRESH_SEEDS, count)]

    def _searched(self) -> list[Trial]:
        return ranking.trials_of_kind(self.record, "search")

    def candidates(self) -> Candidates:
        return {trial.name: ranking.seeds_of(self.record, trial) for trial in self._finalists()}

    @property
    def least_seeds(self) -> int:
        return self.manifest.cuts.seeds or self.study.confirm.seeds

    @property
    def most_seeds(self) -> int:
        return self.study.confirm.most_seeds

    def seeds_for(self, first: Trial, count: int) -> list[TrialRequest]:
        finalist = ranking.original(self.record, first)
        return [
            TrialRequest(finalist.name, "confirm", each, finalist.number, finalist.params, clusters=finalist.clusters)
            for each in reseeded(self.manifest, self.at_full_size(finalist), FRESH_SEEDS, count)
        ]

    def main_candidate(self) -> str | None:
        """The best searched finalist. Two controls get no seeds to settle their own order."""
        return ranking.best_searched(self.record, self.candidates())

    def stages(self, seeds: int) -> dict[str, Work]:
        """The work of each stage, with searched settings at their defaults and pruning at its average rate."""
        manifest, study, of_controls = self.manifest, self.study, self._controls()
        typical, trials = typical_trial(manifest), min(self.expected_trials(), size(study.space))
        one_model = all(name.startswith(AFTER_TRAINING) for name in study.space)
        stages = {"controls": work_of(manifest, of_controls, "select") + work_at_rungs(manifest, of_controls)}
        if one_model:
            stages["search"] = work_on_one_model(manifest, typical, of_controls, trials)
        else:
            stages["search"] = work_with_pruning(manifest, typical, trials)

        count = seeds if study.confirm.finalists else 1
        finalist = study.trial if study.search.proxy else typical.settings
        groups = [
            [TrialRequest("", "confirm", each) for each in reseeded(manifest, settings, FRESH_SEEDS, count)]
            for settings in [finalist, *controls(study, manifest.as_exported).values()]
        ]
        if study.confirm.finalists:
            trained = [[each for each in group if each.settings.train.epochs or study.search.proxy] for group in groups]
            of_a_finalist, *others = (work_of(manifest, group, "select") for group in trained)
            stages["confirmation"] = sum(others, of_a_finalist * min(study.confirm.finalists, trials))
        if one_model and not study.tune:  # then all share their features
            groups = [list(chain(*groups))]
        stages["test"] = sum((work_of(manifest, group, "test", train=False) for group in groups), Work())
        return stages

    def candidates_to_test(self) -> Candidates:
        """The controls, and the best searched finalist whether it wins or not."""
        groups, of_controls = self.candidates(), ranking.trials_of_kind(self.record, "control")
        if ranking.best_group(groups) is None:  # there was no confirmation, or it failed
            best = ranking.ranked(self._searched())[:1]
            groups = {trial.name: [trial] for trial in of_controls + best}
        tested = {ranking.best_searched(self.record, groups), *(control.name for control in of_controls)}
        return {name: trials for name, trials in groups.items() if name in tested}

    def pairs_to_compare(self, groups: Candidates, winner: str | None) -> list[Pair]:
        if winner is None:
            return []
        names = [control.name for control in ranking.trials_of_kind(self.record, "control")]
        pairs = [(winner, control) for control in names if control != winner]
        stock = next(control for control in names if control in UNTUNED_CONTROLS)
        if "tuned" in names and winner not in ("tuned", stock):
            pairs.append(("tuned", stock))  # the share of the gain that needs no training
        searched = ranking.best_searched(self.record, groups)
        if searched and searched != winner:
            pairs += [(searched, control) for control in names if control in (winner, "baseline")]
        return pairs

    def _best_so_far(self) -> list[Trial]:
        return ranking.ranked_with_controls(self.record)[:1]

    def answer(self) -> list[str]:
        best = self.best_trial()
        return search_answer(self.record, best, self.current_verdict()) if best else ["No trial has completed."]

    def next_steps(self) -> list[NextStep]:
        record, best, steps = self.record, self.best_trial(), []
        if best and ranking.original(record, best).kind == "search":
            command = f"cdcls ablate --from {folder_text(record)} --out {new_folder_text(record, 'ablation')}"
            steps.append(NextStep("To measure what each of the winner's settings is worth:", command))
        trials = self.study.search.planned_trials
        if trials <= len(self._searched()) and trials < size(self.study.space):
            command = f"{resume_command(record, self.command)} --set search.trials={2 * trials}"
            steps.append(NextStep("To search on, with twice the trials:", command))
        return steps

    def cautions(self) -> list[str]:
        cautions = early_score_cautions(self.record)
        if not self.manifest.has("test"):
            cautions.append(
                "No target has test images, so the winner is scored only on the images that chose it, which flatters "
                "it. Give a target `role: split` or `role: test`, and run the study with a new --out."
            )
        return cautions

    def design_lines(self) -> list[str]:
        study = self.study
        stopping = f"stopped early at epochs {self.rungs()}" if self.rungs() else "not stopped early"
        lines = [
            f"Controls:   {', '.join(request.name for request in self._controls())}",
            f"Search:     {self.expected_trials()} trials by {study.search.sampler}, {stopping}",
        ]
        for name, axis in study.space.items():
            lines.append(f"  {name}: {axis_text(axis)}")
            for key, values in study.when.get(name, {}).items():
                lines[-1] += f"; when {key} is {' or '.join(map(value_text, values))}"
        if study.search.proxy:
            lines.append(f"Proxy:      {params_text(study.search.proxy)}")
        seeds = seeds_text(self.least_seeds, self.most_seeds)
        return [*lines, f"Confirm:    {study.confirm.finalists} finalists, {seeds}"]

    def expected_trials(self) -> int:
        return self.study.search.planned_trials

    def leaderboard_settings(self) -> list[str]:
        return list(self.study.space)

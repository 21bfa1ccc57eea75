"""A search: controls, then the sampler's trials, then fresh seeds for the finalists, then the test."""

import logging
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any

from cdcls.adapt import episode_count
from cdcls.errors import InputError
from cdcls.settings import TrialSettings
from search.kinds.base import Candidates, Pair, StudyKind
from search.kinds.requests import FRESH_SEEDS, TrialRequest, control_grid, controls, identity, reseeded, tuning_grid
from search.record import Record, Trial, ranking
from search.record.entries import UNTUNED_CONTROLS
from search.study import Study
from search.study.space import extremes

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
            requests.append(TrialRequest(name, "control", settings, tune=control_grid(self.study, name, settings)))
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
        finalists = [] if self.manifest.cuts.out_of_time else self._finalists()
        return [request for trial in finalists for request in self.seeds_for(trial, self.least_seeds)]

    def early_confirmations(self) -> list[TrialRequest]:
        """Under a budget, the controls'. They show what a full training costs while the search can still be cut."""
        if not self.study.search.budget or self.manifest.cuts.out_of_time:
            return []
        of_controls = [trial for trial in self._finalists() if trial.kind == "control"]
        return [request for trial in of_controls for request in self.seeds_for(trial, self.least_seeds)]

    def at_full_size(self, trial: Trial) -> TrialSettings:
        if not trial.proxy:
            return trial.settings
        full = controls(self.study, self.manifest.as_exported).get(trial.name, self.study.trial).dotted()
        values = {name: value for name, value in trial.settings.dotted().items() if name not in self.study.search.proxy}
        return TrialSettings().replace(values | {name: full[name] for name in self.study.search.proxy if name in full})

    def _searched(self) -> list[Trial]:
        return ranking.trials_of_kind(self.record, "search")

    def candidates(self) -> Candidates:
        return {trial.name: self._seeds_of(trial) for trial in self._finalists()}

    def _seeds_of(self, finalist: Trial) -> list[Trial]:
        fresh = ranking.seeds_of(self.record, finalist)
        if not _is_its_first_seed(finalist):
            return fresh
        replaced = (finalist.settings.train.seed + FRESH_SEEDS) % 2**31  # older studies trained this seed too
        return [finalist, *(seed for seed in fresh if seed.settings.train.seed != replaced)]

    @property
    def least_seeds(self) -> int:
        return self.manifest.cuts.seeds or self.study.confirm.seeds

    @property
    def most_seeds(self) -> int:
        return self.study.confirm.most_seeds

    def seeds_for(self, first: Trial, count: int) -> list[TrialRequest]:
        finalist = ranking.original(self.record, first)
        seeds = reseeded(self.manifest, self.at_full_size(finalist), FRESH_SEEDS, count)
        return [
            TrialRequest(finalist.name, "confirm", each, finalist.number, finalist.params, clusters=finalist.clusters)
            for each in (seeds[1:] if _is_its_first_seed(finalist) else seeds)
        ]

    def main_candidate(self) -> str | None:
        """The best searched finalist. Two controls get no seeds to settle their own order."""
        return ranking.best_searched(self.record, self.candidates())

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
        if "neighbours" in names and winner != "neighbours":
            pairs.append(("neighbours", "tuned" if "tuned" in names else stock))  # and that of the unlabelled images
        searched = ranking.best_searched(self.record, groups)
        if searched and searched != winner:
            pairs += [(searched, control) for control in names if control in (winner, "baseline")]
        return pairs

    def checkpoints(self) -> list[Trial]:
        trials = ranking.trials_of_kind(self.record, "control") + self._searched()
        trials += ranking.trials_of_kind(self.record, "confirm")
        return ranking.ranked([trial for trial in trials if not trial.proxy])

    def rivals(self) -> list[str]:
        names = [control.name for control in ranking.trials_of_kind(self.record, "control")]
        unaided = ["tuned"] if self.study.uses_unlabelled else []
        return [*[name for name in UNTUNED_CONTROLS if name in names][:1], *unaided, "baseline"]

    def best_trial(self) -> Trial | None:
        """Until a trial has run at full size, the best one under the proxy."""
        return super().best_trial() or next(iter(self._best_so_far()), None)

    def _best_so_far(self) -> list[Trial]:
        return ranking.ranked_with_controls(self.record)[:1]

    def expected_trials(self) -> int:
        return self.study.search.planned_trials


def _is_its_first_seed(finalist: Trial) -> bool:
    """Whether its training in the search counts among its seeds. A control's does, as no lucky score picked it."""
    return finalist.kind == "control" and not finalist.proxy

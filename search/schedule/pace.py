"""How long this study's trials take, by its own measurements, and from that how long the rest of it will."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median

from cdcls.settings import TrialSettings
from search.design.work import pool_sizes, survivors, typical_trial
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.record.entries import Activity

_RECENT = 6  # trials that a time is taken from, so that it follows a change of machine
# Ended trials, from which the rate of pruning is taken. The sampler's first ten are random, and more often pruned.
_ENOUGH_SEARCHED = 14


class Pace:
    """All times are in seconds, for so many workers."""

    def __init__(self, record: Record, workers: int) -> None:
        self.record, self.workers, self.kind = record, max(1, workers), kind_of(record)
        self._seen: dict[tuple[Activity, bool], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for trial in record.trials:
            for activity, (count, seconds) in trial.timings.items():
                tuned = bool(trial.tune) and activity in ("rung", "select")
                self._seen[activity, tuned][trial.settings.backbone.image_size].append(seconds / count)

    @property
    def is_known(self) -> bool:
        """Whether both an epoch and an evaluation have been timed, as far as the study has them."""
        timed = {activity for activity, _ in self._seen}
        trains = any(trial.settings.train.epochs for trial in self.record.trials)
        return bool(timed - {"epoch"}) and ("epoch" in timed or not trains)

    def time_left(self) -> float:
        """Until the verdict, unless seeds are added."""
        confirm = self.record.manifest.study.confirm
        finalists = self.record.manifest.cuts.finalists or confirm.finalists
        searching = self.unfinished() + self._suggestions_left() / self.workers
        return searching + self.confirmation(finalists, self.kind.least_seeds)

    def is_sure_of(self, time_left: float) -> bool:
        """Whether that estimate would still do if none of the trials to come were pruned, or that is known by now."""
        if not self.kind.has_trials_to_suggest() or len(self._ended()) >= _ENOUGH_SEARCHED:
            return True
        to_come = self.record.manifest.study.search.trials - len(ranking.trials_of_kind(self.record, "search"))
        return (to_come * self.searched_trial() - self._suggestions_left()) / self.workers < 0.4 * time_left

    def unfinished(self, *extra: float) -> float:
        """For the trials that have been added, if none is pruned, and for `extra` jobs of these lengths."""
        return self.makespan([*(self._rest_of(trial) for trial in self.record.trials if trial.unfinished), *extra])

    def confirmation(self, finalists: int, seeds: int) -> float:
        """For the confirmations that have not been added yet, and then the test."""
        trainings = map(self.trial, self.kind.expected_confirmations(finalists, seeds))
        return self.makespan(trainings) + self.tests(self.kind.expected_tests(seeds))

    def tests(self, trials: Iterable[TrialSettings]) -> float:
        return self.makespan(self._time("test", each) for each in trials) if self.record.manifest.has("test") else 0

    def trial(self, settings: TrialSettings, *, tuned: bool = False) -> float:
        return settings.train.epochs * self._time("epoch", settings) + self._time("select", settings, tuned=tuned)

    def searched_trial(self) -> float:
        """For one more, if it is not pruned."""
        typical = typical_trial(self.record.manifest)
        rungs = len(self.kind.rungs()) * self._time("rung", typical.settings, tuned=bool(typical.tune))
        return rungs + self.trial(typical.settings, tuned=bool(typical.tune))

    def makespan(self, jobs: Iterable[float]) -> float:
        """Until the last job ends, when each in turn goes to the worker that is free first."""
        ends = [0.0] * min(self.workers, 10_000)
        for job in jobs:
            heapq.heapreplace(ends, ends[0] + job)
        return max(ends)

    def _rest_of(self, trial: Trial) -> float:
        settings, done, tuned = trial.settings, len(trial.curve), bool(trial.tune)
        rungs = sum(done < rung < settings.train.epochs for rung in self.kind.rungs()) if trial.of is None else 0
        whole = self.trial(settings, tuned=tuned) + rungs * self._time("rung", settings, tuned=tuned)
        return whole - done * self._time("epoch", settings)

    def _ended(self) -> list[Trial]:
        return [
            trial for trial in ranking.trials_of_kind(self.record, "search") if not trial.unfinished and trial.timings
        ]

    def _suggestions_left(self) -> float:
        """The workers' time for the trials that the sampler has yet to suggest."""
        if not self.kind.has_trials_to_suggest():
            return 0
        search, searched = self.record.manifest.study.search, ranking.trials_of_kind(self.record, "search")
        if len(ended := self._ended()) >= _ENOUGH_SEARCHED:
            each = fmean(
                sum(seconds for _, seconds in trial.timings.values())
                for trial in ended[-max(_RECENT, len(ended) // 2) :]
            )
            return each * (search.trials - len(searched))

        typical = typical_trial(self.record.manifest)
        settings, tuned = typical.settings, bool(typical.tune)
        total, reached = 0.0, 0
        before, after = float(len(searched)), float(search.trials)  # how many come so far, without the rest and with it
        for rung in self.kind.rungs():
            stage = (rung - reached) * self._time("epoch", settings) + self._time("rung", settings, tuned=tuned)
            total += stage * (after - before)
            before, after, reached = survivors(before, search.reduction), survivors(after, search.reduction), rung
        return total + (after - before) * (self.trial(settings, tuned=tuned) - reached * self._time("epoch", settings))

    def _time(self, activity: Activity, settings: TrialSettings, *, tuned: bool = False) -> float:
        """For one epoch or evaluation. One that has not been timed is scaled from the most similar that has."""
        size = settings.backbone.image_size
        similar: list[Activity] = [activity] if activity == "epoch" else [activity, "select", "test", "rung"]
        for source in similar:
            if by_size := self._seen.get((source, tuned)) or self._seen.get((source, not tuned)):
                nearest = min(by_size, key=lambda other: abs(other - size))
                images = self._images(activity) / (self._images(source) or 1)
                return median(by_size[nearest][-_RECENT:]) * (size / nearest) ** 2 * images
        return 0

    def _images(self, activity: Activity) -> int:
        manifest = self.record.manifest
        if activity == "epoch":
            return 1
        if activity == "rung":
            return sum(pool_sizes(manifest, "select", manifest.study.search.rung_images))
        return sum(pool_sizes(manifest, activity))

"""`search.budget`: ending the search, and limiting the confirmation, so that the result comes on time.

These decisions depend on the clock. So each is stored in the manifest's `cuts`, and `next_action` reads it from there:
a resumed study goes on as it would have.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from cdcls.errors import counted
from search.kinds import kind_of
from search.kinds.requests import TrialRequest
from search.labels import duration_text
from search.record import Record, Trial, ranking
from search.schedule.forecast import (
    Job,
    ObservedPrices,
    duration,
    expected_trial,
    remaining_jobs,
    training_job,
    typical_trial,
)

log = logging.getLogger(__name__)

CLOSING_SECONDS = 15  # kept back for the report and MLflow
_TOLERANCE = 0.05  # of the budget. The search may have ended on the second, and an estimate is no better than this


class Clock:
    """The time that a study has taken. Setting the machine's clock does not move it."""

    def __init__(self, record: Record) -> None:
        *earlier, running = record.manifest.launches
        self._earlier = sum(launch.seconds for launch in earlier)
        self._launched = time.monotonic() - max(0, time.time() - running.started)

    def in_this_launch(self) -> float:
        return time.monotonic() - self._launched

    def in_all(self) -> float:
        return self._earlier + self.in_this_launch()


class Budget:
    def __init__(self, record: Record, clock: Clock, workers: Callable[[], int]) -> None:
        assert record.manifest.study.search.budget
        self.record, self.manifest, self.clock, self.workers = record, record.manifest, clock, workers
        self.kind, self.seconds = kind_of(record), record.manifest.study.search.budget
        self._announced = self.manifest.study.search.trials  # the trials that the user expects

    def left(self) -> float:
        return self.seconds - self.clock.in_all() - CLOSING_SECONDS

    def admit_suggestion(self) -> bool:
        """Whether one more trial could run to its end. If none ever will, this ends the search."""
        searched = ranking.trials_of_kind(self.record, "search")
        running = [trial for trial in searched if trial.unfinished]
        is_first = not running and not ranking.ranked(searched) and self.left() > 0  # a search needs one
        if not ObservedPrices(self.record).are_known:
            return is_first or len(running) < self.workers()
        jobs = remaining_jobs(self.record)
        certain = [job for job in jobs if not job.is_suggestion]
        self._announce(len(searched), [job for job in jobs if job.is_suggestion], certain)
        if is_first or self._time([*certain, training_job(self.kind, typical_trial(self.manifest))]) <= self.left():
            return True
        if not any(trial.unfinished for trial in self.record.trials if trial.kind != "confirm"):
            log.info("The budget ends the search after %s.", counted(len(searched), "trial"))
            self._cut(search_ended=True)
        return False

    def _announce(self, started: int, suggestions: list[Job], certain: list[Job]) -> None:
        """Say how many trials the budget will buy, whenever that is well below what the user was last told."""
        needed, spare = self._time(suggestions), max(0, self.left() - self._time(certain))
        if needed > spare:
            bought = max(1, started + int(sum(job.count for job in suggestions) * spare / needed))
            if bought < 0.7 * self._announced:
                self._announced = bought
                log.warning(
                    "At this pace the budget buys about %d of the %d trials. For all of them, give about %s.",
                    bought,
                    self.manifest.study.search.trials,
                    duration_text(self.seconds - self.left() + self._time(certain) + needed),
                )

    def overdue_trials(self) -> list[Trial]:
        """The trials to give up: searched ones that take the confirmation's time, and any that take the test's."""
        unfinished = [trial for trial in self.record.trials if trial.unfinished]
        if not unfinished:
            return []
        jobs = remaining_jobs(self.record)
        if self._time([job for job in jobs if job.part == "test"]) > self.left() + _TOLERANCE * self.seconds:
            self._cut(search_ended=True, no_added_seeds=True, out_of_time=True)
            return unfinished
        searched = [trial for trial in unfinished if trial.kind == "search"]
        has_a_finalist = ranking.ranked(ranking.trials_of_kind(self.record, "search"))
        if searched and has_a_finalist and self._time([job for job in jobs if job.phase]) >= self.left():
            self._cut(search_ended=True)
            return searched
        return []

    def longest_silence(self) -> float:
        """A job that reports nothing for so long is taken to hang, while there is still time for the others."""
        return self.seconds / min(3, len(self.record.trials))

    def cut_confirmation_to_fit(self) -> bool:
        """Cut the finalists, then their seeds, and then all of it, until it fits. Returns whether anything was cut."""
        finalists, seeds = self.manifest.cuts.finalists or self.manifest.study.confirm.finalists, self.kind.least_seeds
        options = [(fewer, seeds) for fewer in range(finalists, 0, -1)] + [
            (1, fewer) for fewer in range(seeds - 1, 0, -1)
        ]
        for option in options:
            jobs = remaining_jobs(self.record, finalists=option[0], seeds=option[1])
            if self._time(jobs) <= self.left() + _TOLERANCE * self.seconds:
                if option != options[0]:
                    self._cut(finalists=option[0], seeds=option[1])
                return option != options[0]
        self._cut(no_added_seeds=True, out_of_time=True)
        return True

    def admit_seeds(self, requests: list[TrialRequest]) -> bool:
        """Whether these added seeds fit. If not, no more will be asked for."""
        added = [expected_trial(self.manifest, request) for request in requests]
        jobs = [*(training_job(self.kind, trial) for trial in added), *(Job(trial, "test") for trial in added)]
        if self._time(jobs + remaining_jobs(self.record)) <= self.left():
            return True
        self._cut(no_added_seeds=True)
        return False

    def _time(self, jobs: list[Job]) -> float:
        return duration(jobs, ObservedPrices(self.record), self.workers())

    def _cut(self, **cuts: Any) -> None:
        self.manifest.cuts = self.manifest.cuts.model_copy(update=cuts)
        self.record.save_manifest()

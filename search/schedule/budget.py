"""`search.budget`: ending the search, and limiting the confirmation, so that the verdict comes on time.

These decisions depend on the clock. So each is stored in the manifest's `cuts`, and `next_action` reads it from there:
a resumed study goes on as it would have.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from search.design.requests import TrialRequest
from search.kinds import kind_of
from search.record import Manifest, Record, Trial, ranking
from search.schedule.pace import Pace

log = logging.getLogger(__name__)

CLOSING_SECONDS = 15  # kept back for the report and MLflow


def time_used(manifest: Manifest) -> float:
    """The seconds that all launches have taken, with the running one."""
    *earlier, running = manifest.launches
    return sum((each.ended or each.started) - each.started for each in earlier) + time.time() - running.started


class Budget:
    def __init__(self, record: Record, workers: Callable[[], int]) -> None:
        self.record, self.manifest, self.workers = record, record.manifest, workers
        self.kind, self.confirm = kind_of(record), record.manifest.study.confirm

    def left(self) -> float:
        assert self.manifest.study.search.budget
        return self.manifest.study.search.budget - time_used(self.manifest) - CLOSING_SECONDS

    def admit_suggestion(self) -> bool:
        """Whether one more trial could run to its end. If none ever will, this ends the search."""
        searched, pace = ranking.trials_of_kind(self.record, "search"), self._pace()
        running = [trial for trial in searched if trial.unfinished]
        if not running and not ranking.ranked(searched) and self.left() > 0:  # a verdict needs one
            return True
        if not pace.is_known:
            return len(running) < pace.workers
        if pace.unfinished(pace.searched_trial()) + self._reserve(pace) <= self.left():
            return True
        if not any(trial.unfinished for trial in self.record.trials if trial.kind != "confirm"):
            log.info("The budget ends the search after %d trials.", len(searched))
            self._cut(search_ended=True)
        return False

    def overdue_trials(self) -> list[Trial]:
        """The searched trials to give up, because they would take the time that the confirmation needs."""
        searched = ranking.trials_of_kind(self.record, "search")
        running = [trial for trial in searched if trial.unfinished]
        if not running or not ranking.ranked(searched) or self._reserve(self._pace()) < self.left():
            return []
        self._cut(search_ended=True)
        return running

    def cut_confirmation_to_fit(self) -> bool:
        """Cut the finalists, and then their seeds, until they fit. Returns whether anything was cut."""
        cuts, pace = self.manifest.cuts, self._pace()
        finalists, seeds = asked = cuts.finalists or self.confirm.finalists, self.kind.least_seeds
        # The search may have ended on the second, so the estimate gets the tolerance that the budget has.
        allowed = self.left() + 0.05 * (self.manifest.study.search.budget or 0)
        while (finalists, seeds) != (1, 1) and pace.unfinished() + pace.confirmation(finalists, seeds) > allowed:
            finalists, seeds = (finalists - 1, seeds) if finalists > 1 else (1, seeds - 1)
        if (finalists, seeds) != asked:
            self._cut(finalists=finalists, seeds=seeds)
        return (finalists, seeds) != asked

    def admit_seeds(self, requests: list[TrialRequest]) -> bool:
        """Whether these added seeds fit. If not, no more will be asked for."""
        pace = self._pace()
        earlier = [trial.settings for seeds in self.kind.candidates_to_test().values() for trial in seeds]
        added = [request.settings for request in requests]
        if pace.makespan(map(pace.trial, added)) + pace.tests(earlier + added) <= self.left():
            return True
        self._cut(no_added_seeds=True)
        return False

    def _pace(self) -> Pace:
        return Pace(self.record, self.workers())

    def _reserve(self, pace: Pace) -> float:
        return pace.confirmation(self.confirm.finalists, self.kind.least_seeds)

    def _cut(self, **cuts: Any) -> None:
        self.manifest.cuts = self.manifest.cuts.model_copy(update=cuts)
        self.record.save_manifest()

"""Progress on standard error: a live display on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cdcls.cli.console import printable
from search.labels import duration_text, params_text, score_text
from search.record import Trial, ranking
from search.schedule.budget import CLOSING_SECONDS
from search.schedule.coordinator import Coordinator
from search.schedule.forecast import ENOUGH_SEARCHED, ObservedPrices, duration, remaining_jobs, training_job

log = logging.getLogger(__name__)

_ESTIMATE_SECONDS = 2  # between two estimates of the time left
_QUIET_SECONDS = 60  # off a terminal, an epoch is worth a line only after so long a silence


class Progress:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.record, self.kind = coordinator, coordinator.record, coordinator.kind
        self.started = self.spoke = time.monotonic()
        self.estimate: tuple[float | None, float] = None, 0.0  # the seconds left, and when that was estimated
        self.announced = {trial.number for trial in self.record.trials if not trial.unfinished}
        self.live = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            options: dict[str, Any] = {"transient": True, "refresh_per_second": 1, "redirect_stdout": False}
            self.live = Live(console=Console(stderr=True), get_renderable=self._render, **options)

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def trial_changed(self, number: int) -> None:
        trial, now = self.record.trials[number], time.monotonic()
        if now > self.estimate[1] + _ESTIMATE_SECONDS:
            self.estimate = self._estimate_time_left(), now
        ended = not trial.unfinished and number not in self.announced
        if ended:
            self.announced.add(number)
        if ended or (not self.live and trial.state == "running" and now > self.spoke + _QUIET_SECONDS):
            self.spoke = now
            log.info("%s%s", _describe(trial), "" if self.live else f" [{self._standing()}]")

    def _estimate_time_left(self) -> float | None:
        """The seconds left. None until a tenth of the work is done, and until it is clear how much is pruned."""
        record, budget, workers = self.record, self.coordinator.budget, self.coordinator.workers
        prices = ObservedPrices(record)
        if not prices.are_known:
            return None
        jobs = remaining_jobs(record)
        left = duration(jobs, prices, workers)
        if budget and left > budget.left():
            return max(0, budget.left()) + CLOSING_SECONDS
        done = sum(trial.seconds for trial in record.trials) / workers
        ended = sum(not trial.unfinished for trial in ranking.trials_of_kind(record, "search"))
        suggestions = [job for job in jobs if job.is_suggestion and ended < ENOUGH_SEARCHED]
        if_unpruned = sum(job.count * prices(training_job(self.kind, job.trial)) - prices(job) for job in suggestions)
        is_sure = done >= 0.1 * (done + left) and if_unpruned / workers <= 0.4 * left
        return left + CLOSING_SECONDS if is_sure else None

    def _time_left(self) -> float | None:
        left, when = self.estimate
        return None if left is None else max(1, left - (time.monotonic() - when))

    def _standing(self) -> str:
        ended = sum(not trial.unfinished for trial in ranking.trials_of_kind(self.record, self.kind.trial_kind))
        parts = [f"{ended}/{self.kind.expected_trials()} trials"]
        if best := self.kind.best_trial():
            parts.append(f"best {score_text(best.score)} ({best.name})")
        if (left := self._time_left()) is None:
            parts.append("too early to tell the time left")
        else:
            may_grow = self.kind.adds_seeds and not self.kind.study.search.budget and not self.kind.current_verdict()
            parts.append(f"about {duration_text(left)} left{' unless seeds are added' if may_grow else ''}")
        return ", ".join(parts)

    def _render(self) -> Group:
        running = [printable(f"  {_describe(trial)}") for trial in self.record.trials if trial.state == "running"]
        lines = [Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in running[:16]]
        passed, left = time.monotonic() - self.started, self._time_left()
        bar = ProgressBar(None if left is None else passed + left, passed, width=60)
        return Group(*lines, bar, Text(""), Text(printable(f"{duration_text(passed)}: {self._standing()}")))


def _describe(trial: Trial) -> str:
    what = params_text(trial.params) if trial.kind == "search" else trial.name
    what += f", seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""
    text = f"Trial {trial.number} ({what}): {trial.state}"
    if epochs := trial.settings.train.epochs:
        text += f" at epoch {len(trial.curve)}/{epochs}"
    if trial.error:
        return f"{text}, {trial.error}"
    return text if trial.score is None else f"{text}, score {trial.score:.2f}"

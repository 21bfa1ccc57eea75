"""Progress on standard error: a live display on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cdcls.cli.console import printable
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.schedule.budget import CLOSING_SECONDS, time_used
from search.schedule.pace import Pace
from search.wording.labels import duration_text, params_text, score_text

log = logging.getLogger(__name__)

_ESTIMATE_SECONDS = 2  # between two estimates of the time left
_QUIET_SECONDS = 60  # off a terminal, an epoch is worth a line only after so long a silence


class Progress:
    def __init__(self, record: Record, workers: Callable[[], int]) -> None:
        self.record, self.started, self.spoke = record, time.monotonic(), time.monotonic()
        self.kind = kind_of(record)
        self.workers = workers
        self.estimate: tuple[float | None, float] = None, 0.0  # the seconds left, and when that was estimated
        self.announced = {trial.number for trial in record.trials if not trial.unfinished}
        on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        console = Console(stderr=True)
        self.live = (
            Live(
                console=console,
                get_renderable=self._render,
                transient=True,
                refresh_per_second=1,
                redirect_stdout=False,
            )
            if on_terminal
            else None
        )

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
        manifest, pace = self.record.manifest, Pace(self.record, self.workers())
        if not pace.is_known:
            return None
        left = pace.time_left() + CLOSING_SECONDS
        budget = manifest.study.search.budget
        if budget and left > budget - time_used(manifest):
            return max(CLOSING_SECONDS, budget - time_used(manifest))
        done = sum(trial.seconds for trial in self.record.trials) / pace.workers
        return left if done >= 0.1 * (done + left) and pace.is_sure_of(left) else None

    def _time_left(self) -> float | None:
        left, when = self.estimate
        return None if left is None else max(1, left - (time.monotonic() - when))

    def _standing(self) -> str:
        record, best = self.record, kind_of(self.record).best_trial()
        searched = ranking.trials_of_kind(record, self.kind.trial_kind)
        total = self.kind.expected_trials()
        parts = [f"{sum(not trial.unfinished for trial in searched)}/{total} trials"]
        if best:
            parts.append(f"best {score_text(best.score)} ({best.name})")
        if (left := self._time_left()) is None:
            parts.append("too early to tell the time left")
        else:
            may_grow = self.kind.adds_seeds and not self.kind.study.search.budget and not self.kind.current_verdict()
            parts.append(f"about {duration_text(left)} left{' unless seeds are added' if may_grow else ''}")
        return ", ".join(parts)

    def _render(self) -> Group:
        running = [trial for trial in self.record.trials if trial.state == "running"]
        lines = [
            Text(printable(f"  {_describe(trial)}"), "dim", no_wrap=True, overflow="ellipsis") for trial in running[:16]
        ]
        passed, left = time.monotonic() - self.started, self._time_left()
        bar = ProgressBar(None if left is None else passed + left, passed, width=60)
        return Group(
            *lines,
            bar,
            Text(""),
            Text(printable(f"{duration_text(time.monotonic() - self.started)}: {self._standing()}")),
        )


def _describe(trial: Trial) -> str:
    what = params_text(trial.params) if trial.kind == "search" else trial.name
    what += f", seed {trial.settings.train.seed}" if trial.kind in ("confirm", "arm") else ""
    outcome = (
        f"{trial.state} at epoch {len(trial.curve)}/{trial.settings.train.epochs}"
        if trial.settings.train.epochs
        else trial.state
    )
    detail = trial.error or (trial.score is not None and f"score {trial.score:.2f}")
    return f"Trial {trial.number} ({what}): {outcome}{f', {detail}' if detail else ''}"

"""Progress on standard error: a live display on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cdcls.cli.console import printable
from search.design.work import epoch_images
from search.kinds import kind_of
from search.record import Record, Trial, ranking
from search.wording.labels import duration_text, params_text, score_text

log = logging.getLogger(__name__)

_BACKWARD = 2  # what a backward pass costs, in forward passes
_QUIET_SECONDS = 60  # off a terminal, an epoch is worth a line only after so long a silence


class Progress:
    def __init__(self, record: Record) -> None:
        self.record, self.started, self.spoke = record, time.monotonic(), time.monotonic()
        self.kind = kind_of(record)
        stages = self.kind.forecast().values()
        self.expected = sum(work.images + _BACKWARD * work.trained for work in stages)
        self.done_before = self._done()
        self.left: tuple[float, float] | None = None  # seconds, and when that was estimated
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
        trial, now, done = self.record.trials[number], time.monotonic(), self._done()
        if done > self.done_before:
            unfinished = max(self.expected - done, 0.02 * self.expected)  # the forecast is an average
            self.left = unfinished * (now - self.started) / (done - self.done_before), now
        ended = not trial.unfinished and number not in self.announced
        if ended:
            self.announced.add(number)
        if ended or (not self.live and trial.state == "running" and now > self.spoke + _QUIET_SECONDS):
            self.spoke = now
            log.info("%s%s", _describe(trial), "" if self.live else f" [{self._standing()}]")

    def _done(self) -> int:
        """The work done so far, in forward passes."""
        manifest, trials = self.record.manifest, self.record.trials
        trained = {
            trial.training: len(trial.curve) * epoch_images(manifest, trial.settings) for trial in trials if trial.curve
        }
        return sum(trial.images for trial in trials) + _BACKWARD * sum(trained.values())

    def _standing(self) -> str:
        record, best = self.record, kind_of(self.record).best_trial()
        searched = ranking.of_kind(record, self.kind.trial_kind)
        total = self.kind.expected_trials()
        parts = [f"{sum(not trial.unfinished for trial in searched)}/{total} trials"]
        if best:
            parts.append(f"best {score_text(best.score)} ({best.name})")
        if self.left:
            parts.append(f"about {duration_text(max(1, self.left[0] - time.monotonic() + self.left[1]))} left")
        return ", ".join(parts)

    def _render(self) -> Group:
        running = [trial for trial in self.record.trials if trial.state == "running"]
        lines = [
            Text(printable(f"  {_describe(trial)}"), "dim", no_wrap=True, overflow="ellipsis") for trial in running[:16]
        ]
        bar = ProgressBar(self.expected, min(self._done(), 0.98 * self.expected), width=60)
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

"""Running jobs one after the other in the driver's own process, without Ray."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from search.runner.resources import ResourceBundle
from search.runner.worker import Worker
from search.schedule.coordinator import Coordinator
from search.schedule.jobs import Job


class _Unwanted(BaseException):
    """Leaves a job that was dropped or is out of time. No `except Exception` in a user's code holds it up."""


def run_inline(coordinator: Coordinator, share: ResourceBundle, should_stop: Callable[[], bool]) -> None:
    worker = Worker(Path(coordinator.record.address), coordinator.manifest.launches[-1].id)
    while not should_stop() and (job := coordinator.next_job()):
        job.gpu, job.threads = share.gpus, math.ceil(share.cpus)
        with suppress(_Unwanted):
            _run_job(coordinator, worker, job, should_stop)


def _run_job(coordinator: Coordinator, worker: Worker, job: Job, should_stop: Callable[[], bool]) -> None:
    def end_unwanted_trials() -> None:
        coordinator.end_unwanted_trials()
        if job.trial not in coordinator.running:
            raise _Unwanted

    coordinator.watchdog.start(job.trial)
    reports, goes_on = worker.run(job), True
    while goes_on and not should_stop():
        end_unwanted_trials()
        with _every_second(end_unwanted_trials):
            report = next(reports)
        goes_on = coordinator.handle_report(job.trial, report)


@contextmanager
def _every_second(function: Callable[[], None]) -> Iterator[None]:
    """Interrupt the body once a second to call a function. This works in the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGALRM, lambda *_: function())
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)

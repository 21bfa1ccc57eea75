"""Ray Tune as the executor: it places jobs, reuses their actors, and notices their deaths.

Each launch is a fresh Tune experiment, and each job a fresh Tune trial. Tune remembers nothing that matters.
"""

import logging
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler

from search.runner.actor import JobRunner
from search.runner.node_check import DriverEnvironment
from search.runner.resources import ResourceBundle
from search.schedule.coordinator import Coordinator
from search.schedule.jobs import parse_report

log = logging.getLogger(__name__)

_WORKER_START_SECONDS = 90


class _Stopped(Exception):
    """Leaves Tune's loop at once. Its own way of stopping waits for running steps, which are whole epochs."""


@dataclass
class _Dispatch:
    """What the three hooks below share."""

    coordinator: Coordinator
    share: ResourceBundle
    capacity: Callable[[], int]
    should_stop: Callable[[], bool]
    driver_env: DriverEnvironment | None
    numbers: dict[str, int] = field(default_factory=dict)  # Tune's trial id → our trial number
    faults: dict[str, OSError] = field(default_factory=dict)  # what a worker said of its machine before it ended
    failure: OSError | None = None  # of the driver, in booking a report

    def check_stop(self) -> None:
        if self.failure:
            raise self.failure
        if self.should_stop():
            raise _Stopped

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # Tune pickles its hooks, for a restore that we never ask for


class _Searcher(tune.search.Searcher):
    def __init__(self, dispatch: _Dispatch) -> None:
        super().__init__()
        self.dispatch = dispatch

    def suggest(self, trial_id: str) -> Any:
        self.dispatch.check_stop()  # with nothing running, Tune keeps asking here and calls no other hook
        coordinator, share = self.dispatch.coordinator, self.dispatch.share
        job = coordinator.next_job() if len(coordinator.running) < self.dispatch.capacity() else None
        if job is None:
            return self.FINISHED if coordinator.done else None
        self.dispatch.numbers[trial_id] = job.trial
        job.gpu, job.threads = share.gpus, math.ceil(share.cpus)
        driver_env = self.dispatch.driver_env
        return {"job": job.model_dump_json(), "driver_env": driver_env and driver_env.model_dump_json()}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Nothing to do: the scheduler has recorded the result."""

    def save(self, checkpoint_path: str) -> None:
        """Nothing to save: the record holds the state."""


class _Scheduler(FIFOScheduler):
    def __init__(self, dispatch: _Dispatch) -> None:
        super().__init__()
        self.dispatch = dispatch
        self.added: dict[TuneTrial, float] = {}
        self.relayed: set[tuple[str, str]] = set()

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.added[trial] = time.monotonic()

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        """The trial that gets the next free worker: the newest, unless an older one has waited for too long."""
        # Tune ends the worker that was starting for the chosen trial. With the oldest, a slot would stay empty.
        self.added = {trial: since for trial, since in self.added.items() if trial.status == TuneTrial.PENDING}
        overdue = [trial for trial, since in self.added.items() if time.monotonic() > since + _WORKER_START_SECONDS]
        return overdue[0] if overdue else next(reversed(self.added), None)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        for warning in result["warnings"]:
            if (result["host"], warning) not in self.relayed:
                self.relayed.add((result["host"], warning))
                log.warning("A worker on %s: %s", result["host"], warning)
        if "fault" in result:
            fault = self.dispatch.faults[trial.trial_id] = OSError(result["fault"])
            fault.errno = result["errno"]
            return self.CONTINUE
        if trial.trial_id not in self.dispatch.numbers:  # it was sent just before its worker was ended
            return self.CONTINUE
        number, report = self.dispatch.numbers[trial.trial_id], parse_report(result["report"])
        try:
            goes_on = self.dispatch.coordinator.handle_report(number, report)
        except OSError as error:  # raised from this hook, Tune would turn it into the text of a traceback
            self.dispatch.failure = error
            return self.STOP
        if not goes_on:
            del self.dispatch.numbers[trial.trial_id]
        return self.CONTINUE if goes_on else self.STOP


class _Watcher(tune.Callback):
    def __init__(self, dispatch: _Dispatch) -> None:
        self.dispatch = dispatch

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        if trial.trial_id in self.dispatch.numbers:
            self.dispatch.coordinator.watchdog.start(self.dispatch.numbers[trial.trial_id])

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        if iteration == 0 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGTERM))  # Tune has just taken it over
        self.dispatch.check_stop()
        for trial in trials:  # `on_trial_error` misses an actor that dies while it is being reused
            if trial.status == TuneTrial.ERROR and trial.trial_id in self.dispatch.numbers:
                cause = self.dispatch.faults.pop(trial.trial_id, None)
                if (number := self.dispatch.numbers.pop(trial.trial_id)) in self.dispatch.coordinator.running:
                    self.dispatch.coordinator.handle_lost_worker(number, cause)
        self._end_unwanted_workers(trials)

    def _end_unwanted_workers(self, trials: list[TuneTrial]) -> None:
        """Kill the workers of dropped trials. Tune's own way waits for their step, which may be what hangs."""
        numbers, coordinator = self.dispatch.numbers, self.dispatch.coordinator
        coordinator.end_unwanted_trials()
        for trial in trials:
            unwanted = trial.trial_id in numbers and numbers[trial.trial_id] not in coordinator.running
            if unwanted and trial.status == TuneTrial.RUNNING and (worker := trial.temporary_state.ray_actor):
                del numbers[trial.trial_id]
                ray.kill(worker)


def run_tune(
    coordinator: Coordinator,
    share: ResourceBundle,
    capacity: Callable[[], int],
    should_stop: Callable[[], bool],
    driver_env: DriverEnvironment | None,
) -> None:
    """Run jobs on Ray until the study is done or has to stop. Workers of a local Ray need no `driver_env`."""
    dispatch = _Dispatch(coordinator, share, capacity, should_stop, driver_env)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"), suppress(_Stopped):
        tune.Tuner(
            tune.with_resources(JobRunner, {"cpu": share.cpus, "gpu": share.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(dispatch),
                scheduler=_Scheduler(dispatch),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(coordinator.record.folder.absolute() / ".scratch"),
                callbacks=[_Watcher(dispatch)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()

"""The worker as a Ray Tune actor. Workers import this module, so it leaves out all that only the driver needs."""

import logging
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune

from cdcls.errors import InputError
from search.runner.node_check import DriverEnvironment
from search.runner.worker import Worker
from search.schedule.jobs import AnyReport, Job

_MOST_WARNINGS = 5  # with one report, for a term may have something new to say at every batch


class _Warnings(logging.Handler):
    """Keeps what is logged or warned of in this process, until it can go to the driver."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().strip().partition("\n")[0]
        if len(self.messages) < _MOST_WARNINGS and message not in self.messages:
            self.messages.append(message)

    def take(self) -> list[str]:
        taken, self.messages = self.messages, []
        return taken


class JobRunner(tune.Trainable):
    """Runs one job. Each step returns one report, and the next starts only after the driver has recorded it."""

    worker: Worker | None = None
    reports: Iterator[AnyReport] | None = None
    fault: Exception | None = None

    def setup(self, config: dict[str, Any]) -> None:
        self.node, self.warnings = ray.get_runtime_context().get_node_id(), _Warnings()
        logging.getLogger().addHandler(self.warnings)
        logging.captureWarnings(True)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.reports = None
        return True

    def step(self) -> dict[str, Any]:
        if self.fault:  # the driver has been told why; now have Tune discard this actor
            raise self.fault
        return self._advance() | {"host": socket.gethostname(), "warnings": self.warnings.take()}

    def _advance(self) -> dict[str, Any]:
        try:
            if self.reports is None:
                job = Job.model_validate_json(self.config["job"])
                self.worker = self.worker or self._new_worker(job)
                self.reports = self.worker.run(job)
            report = next(self.reports)
        except (OSError, InputError) as fault:
            self.fault = fault
            return {"fault": str(fault), "errno": getattr(fault, "errno", None)}
        report.node += f" ({self.node[:8]})"
        return {"report": report.model_dump_json()}

    def _new_worker(self, job: Job) -> Worker:
        if self.config["driver_env"]:
            driver_env = DriverEnvironment.model_validate_json(self.config["driver_env"])
            driver_env.set_variables()
            if self.node not in driver_env.usable_nodes:  # Ray gives a new node trials before the driver has checked it
                driver_env.check_machine()
        return Worker(Path(job.folder), job.launch)

"""The worker as a Ray Tune actor. Workers import this module, so it leaves out all that only the driver needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune

from cdcls.errors import InputError
from search.runner.worker import Worker
from search.schedule.jobs import AnyReport, Job


class JobRunner(tune.Trainable):
    """One step is one report. Tune asks for the next only after the driver has booked the last."""

    worker: Worker | None = None
    reports: Iterator[AnyReport] | None = None
    fault: Exception | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.reports = None
        return True

    def step(self) -> dict[str, Any]:
        if self.fault:  # the driver has been told why; now have Tune discard this actor
            raise self.fault
        try:
            if self.reports is None:
                job = Job.model_validate_json(self.config["job"])
                self.worker = self.worker or Worker(Path(job.folder), job.launch)
                self.reports = self.worker.run(job)
            report = next(self.reports)
        except (OSError, InputError) as fault:
            self.fault = fault
            return {"fault": str(fault), "errno": getattr(fault, "errno", None)}
        report.node += f" ({ray.get_runtime_context().get_node_id()[:8]})"
        return {"report": report.model_dump_json()}

"""A worker's peak memory after each epoch of several trials, which it runs one after the other as under Ray.

python -m benchmarks.speed.memory SAMPLES [KEY=VALUE]...
"""

import resource
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.samples import write_study
from cdcls import hardware
from search.schedule.jobs import Trained
from tests.toys import launch_here

device = hardware.pick_device()


def peak():
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


with tempfile.TemporaryDirectory() as scratch:
    study = write_study(Path(sys.argv[1]), Path(scratch), 2, search={"trials": 4, "early_stopping": "none"})
    coordinator, worker = launch_here(study, Path(scratch, "out"), *sys.argv[2:])
    print(f"{hardware.describe(device)}: GB, the most so far")
    while (job := coordinator.next_job()) and job.part == "select":
        job.gpu, peaks = device.type != "cpu", []
        for report in worker.run(job):
            coordinator.handle_report(job.trial, report)
            peaks.append(f"{peak():.2f}" + ("" if isinstance(report, Trained) else " evaluated"))
        print(f"trial {job.trial}:", *peaks, flush=True)

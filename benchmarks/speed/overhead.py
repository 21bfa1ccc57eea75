"""The system's own cost per trial, with trials so small that it is nearly all there is.

python -m benchmarks.speed.overhead
"""

import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from search.record import Record
from tests.toys import COMMAND, mlflow_runs, write_backbone, write_dataset, write_study


def timed(*arguments):
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    data = {name: write_dataset(root / name, 6, 10, seed) for seed, name in enumerate(["source", "near", "far"])}
    toys = SimpleNamespace(backbone=write_backbone(root / "vit"), **data)
    for trials in (50, 500):
        study = write_study(root / "study.yaml", toys, {"search.trials": trials, "trial.train.epochs": 1})
        seconds = timed("search", study, "--out", out := root / str(trials))
        record = Record.open(out)
        assert len(mlflow_runs(out)[2]) == len(record.trials) == trials + 3
        ends = sorted(trial.ended for trial in record.trials)
        print(
            f"{trials} trials: {seconds:.0f} s in all, {seconds / trials:.2f} s a trial with start and end; "
            f"the last 40 ended {(ends[-1] - ends[-41]) / 40:.2f} s apart; "
            f"status {timed('status', out, '--json'):.2f} s; "
            f"report {timed('report', out):.1f} s, {(out / 'report.html').stat().st_size / 1e6:.1f} MB",
            flush=True,
        )

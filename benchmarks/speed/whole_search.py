"""Wall clock of a 16-trial, 9-epoch search against the plain one, each a command of its own with a cold cache.

Ours includes its three controls, the test of the winner, MLflow and the report. Both have the same precision.

python -m benchmarks.speed.whole_search SAMPLES [--per-class 4] [--precision auto]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.samples import write_study
from search.record import Record, ranking
from search.schedule.forecast import before_the_start, image_passes, remaining_jobs


def timed(module, *words):
    with tempfile.TemporaryDirectory() as cache:
        command, started = [sys.executable, "-m", module, *map(str, words)], time.perf_counter()
        ended = subprocess.run(command, env=os.environ | {"CDCLS_CACHE": cache}, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    assert ended.returncode == 0, ended.stderr
    return seconds


def ours(study, *overrides):
    words = [word for override in overrides for word in ("--set", override)]
    seconds = timed("search", "search", study, "--out", study.parent / "out", *words)
    record = Record.open(study.parent / "out")
    best = ranking.ranked(ranking.trials_of_kind(record, "search"))[0]
    expected = sum(sum(image_passes(record.manifest, job)) for job in remaining_jobs(before_the_start(record.manifest)))
    trained = sorted((trial for trial in record.trials if trial.curve), key=lambda trial: trial.curve[0].time)
    print(
        f"{', '.join(record.manifest.launches[-1].hardware)}, {record.manifest.study.trial.train.precision}\n"
        f"cdcls: {seconds:.0f} s; best searched trial {best.score:.2f} {best.params}\n"
        f"  controls: { {trial.name: round(trial.score, 2) for trial in ranking.trials_of_kind(record, 'control')} }\n"
        f"  {sum(len(trial.curve) for trial in trained)} epochs, {sum(trial.seconds for trial in record.trials):.0f} s "
        f"in workers; {sum(trial.images for trial in record.trials):,} image passes, "
        f"forecast {expected:,.0f}\n"
        f"  (epochs, peak GB) of each trial in turn: "
        f"{[(len(trial.curve), round(trial.peak_memory / 1e9, 2)) for trial in trained]}",
        flush=True,
    )
    return seconds


def plain(study):
    """After `ours`, whose folder it reads."""
    seconds = timed("benchmarks.speed.plain_search", study.parent / "out", study.parent / "plain.json")
    best = max(json.loads((study.parent / "plain.json").read_text()), key=lambda trial: trial["score"])
    print(f"plain: {seconds:.0f} s; best trial {best['score']:.2f} {best['params']}", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--per-class", type=int, default=4, help="source images")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        study = write_study(arguments.samples, Path(scratch), arguments.per_class, search={"trials": 16})
        seconds = ours(study, f"trial.train.precision={arguments.precision}")
        print(f"{plain(study) / seconds:.2f}× as fast")

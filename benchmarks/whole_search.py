"""Wall clock of a 16-trial, 9-epoch search against the plain one, each a command of its own with a cold cache.

Ours includes its three controls, the test of the winner, MLflow and the report.

python -m benchmarks.whole_search SAMPLES [--per-class 4]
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
from cdcls import hardware
from search.record import Record
from search.schedule import ranking

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", type=Path)
parser.add_argument("--per-class", type=int, default=4, help="source images")
arguments = parser.parse_args()


def timed(module, *words):
    with tempfile.TemporaryDirectory() as cache:
        command, started = [sys.executable, "-m", module, *map(str, words)], time.perf_counter()
        ended = subprocess.run(command, env=os.environ | {"CDCLS_CACHE": cache}, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    assert ended.returncode == 0, ended.stderr
    return seconds, ended.stdout


def ours(study, precision):
    words = ["search", study, "--out", out := study.parent / precision, "--set", f"trial.train.precision={precision}"]
    stages = json.loads(timed("search", *words, "--dry-run", "--json")[1])["stages"]
    seconds, _ = timed("search", *words)
    record = Record.open(out)
    best = ranking.ranked(ranking.of_kind(record, "search"))[0]
    trained = sorted((trial for trial in record.trials if trial.curve), key=lambda trial: trial.curve[0].time)
    print(
        f"cdcls {precision}: {seconds:.0f} s; best searched trial {best.score:.2f} {best.params}\n"
        f"  controls: { {trial.name: round(trial.score, 2) for trial in ranking.of_kind(record, 'control')} }\n"
        f"  {sum(len(trial.curve) for trial in trained)} epochs, {sum(trial.seconds for trial in record.trials):.0f} s "
        f"in workers; {sum(trial.images for trial in record.trials):,} image passes, "
        f"forecast {sum(stage['image_passes'] for stage in stages.values()):,}\n"
        f"  (epochs, peak GB) of each trial in turn: "
        f"{[(len(trial.curve), round(trial.peak_memory / 1e9, 2)) for trial in trained]}",
        flush=True,
    )
    return seconds


with tempfile.TemporaryDirectory() as scratch:
    root, device = Path(scratch), hardware.pick_device()
    print(hardware.describe(device), flush=True)
    study = write_study(arguments.samples, root, arguments.per_class, search={"trials": 16})
    times = {"fp32": ours(study, "fp32")}
    plain, _ = timed("benchmarks.plain_search", root / "fp32", root / "plain.json")
    best = max(json.loads((root / "plain.json").read_text()), key=lambda trial: trial["score"])
    print(f"plain: {plain:.0f} s; best trial {best['score']:.2f} {best['params']}", flush=True)
    if hardware.has_bf16(device):
        times["bf16"] = ours(study, "bf16")
    print(", ".join(f"{precision} {plain / seconds:.2f}×" for precision, seconds in times.items()))

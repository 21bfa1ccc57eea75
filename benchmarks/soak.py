"""Kills the driver or a worker of a search at random moments, and checks that nothing is lost or doubled.

python -m benchmarks.soak [--kills 30] [--seed 0]
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from search.record import Record, is_study
from tests.toys import COMMAND, mlflow_runs, wait_for, write_backbone, write_dataset, write_study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background it is ignored, and drivers inherit that
rng, trials = random.Random(arguments.seed), 3 * arguments.kills


def epochs(out):
    """Every finished epoch, with the moment at which it finished: one that was trained again has another."""
    trainings = Record.open(out).trainings.values() if is_study(out) else ()
    return {(each.key, epoch): point.time for each in trainings for epoch, point in enumerate(each.curve)}


def descendants(driver):
    with suppress(psutil.Error):
        return psutil.Process(driver.pid).children(recursive=True)
    return []


def title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def workers(driver):
    return [process for process in descendants(driver) if title(process).startswith("ray::JobRunner")]


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    data = {name: write_dataset(root / name, 6, 10, seed) for seed, name in enumerate(["source", "near", "far"])}
    toys = SimpleNamespace(backbone=write_backbone(root / "vit"), **data)
    study = write_study(
        root / "study.yaml", toys, {"search.trials": trials, "trial.train.epochs": 9, "resources.cpus": 1}
    )
    out, driver, seen, family, kills = root / "out", None, {}, set(), Counter()

    def start():
        return subprocess.Popen(
            [*COMMAND, "search", study, "--out", out], stdout=subprocess.DEVNULL, stderr=(root / "log").open("a")
        )

    def check_no_epoch_was_lost():
        now = epochs(out)
        assert seen.items() <= now.items(), f"lost or trained twice: {seen.items() - now.items()}"
        seen.update(now)

    for _ in range(arguments.kills):
        victim = rng.choice(
            ["worker", "worker", "worker", "SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGUSR1"]
        )
        starting = driver is None and victim != "worker" and rng.random() < 0.25
        driver = driver or start()
        if starting:
            time.sleep(rng.uniform(0, 15))
        else:
            wait_for(lambda driver=driver: len(epochs(out)) > len(seen) or driver.poll() is not None)
            time.sleep(rng.uniform(0, 1))
        assert driver.poll() is None, f"the search ended early:\n{(root / 'log').read_text()[-2000:]}"
        family.update(descendants(driver))
        check_no_epoch_was_lost()
        if victim == "worker":
            os.kill(rng.choice(wait_for(lambda driver=driver: workers(driver))).pid, signal.SIGKILL)
        else:
            driver.send_signal(getattr(signal, victim))
            driver.wait(120)
            driver = None
        check_no_epoch_was_lost()
        kills[victim + " while starting" * starting] += 1
        print(f"{victim:8} {len(seen)} epochs so far", flush=True)

    assert (driver or start()).wait(1200) == 0, (root / "log").read_text()[-2000:]
    check_no_epoch_was_lost()
    record, (_, parent, runs) = Record.open(out), mlflow_runs(out)
    states = Counter(trial.state for trial in record.trials if trial.kind == "search")
    assert states["complete"] + states["pruned"] == states.total() == trials, states
    assert [(run.data.tags["trial"], run.data.tags["state"]) for run in runs] == [
        (str(trial.number), trial.state) for trial in record.trials
    ]
    assert not {run.info.status for run in [parent, *runs]} - {"FINISHED", "KILLED"}
    left = [title(process) for process in family if process.is_running() and title(process)]
    assert not left, left
    print(
        f"Survived {dict(kills)}.\n{trials} trials {dict(states)}, {len(runs)} MLflow runs with the controls, "
        f"{len(seen)} epochs, none lost; none of {len(family)} processes left."
    )

"""Hits a search with faults at random moments, and checks that nothing is lost or doubled.

python -m benchmarks.soak [--faults 100] [--seed 0]
"""

import argparse
import os
import random
import shutil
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
from search.schedule.watchdog import drop_trial
from tests.toys import COMMAND, ROOT, mlflow_runs, wait_for, write_backbone, write_dataset, write_study

IN_A_TRIAL = ["ecc", "memory", "no file", "exit", "hang"]
SIGNALS = ["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGUSR1"]
FILES = ["attempts/*/weights-*", "attempts/*/optimizer-*", "attempts/*/*.npz", "trainings/*.json", "backbones/*"]
FILES += ["targets/*", "mlflow/mlflow.db"]


def title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


class Soak:
    def __init__(self, root, trials, seed):
        self.root, self.out, self.trials, self.rng = root, root / "out", trials, random.Random(seed)
        data = {name: write_dataset(root / name, 6, 10, seed) for seed, name in enumerate(["source", "near", "far"])}
        term = {"function": "tests.terms:injected", "options": {"file": str(root / "fault")}}
        changes = {"search.trials": trials, "trial.train.epochs": 9, "trial.losses.test": term, "imports": [str(ROOT)]}
        self.study = write_study(
            root / "study.yaml", SimpleNamespace(backbone=write_backbone(root / "vit"), **data), changes
        )
        self.driver, self.seen, self.excused, self.family, self.faults = None, {}, set(), set(), Counter()

    def record(self):
        return Record.open(self.out, lenient=True)

    def epochs(self):
        """Every finished epoch, with the moment at which it finished: one that was trained again has another."""
        trainings = self.record().trainings.values() if is_study(self.out) else ()
        kept = (each for each in trainings if each.key not in self.excused)
        return {(each.key, epoch): point.time for each in kept for epoch, point in enumerate(each.curve)}

    def check_no_epoch_was_lost(self):
        now = self.epochs()
        lost = [key for key, _ in self.seen.items() - now.items() if key[0] not in self.excused]
        assert not lost, f"lost or trained twice: {lost}"
        self.seen = now

    def start(self):
        if self.driver is None:
            command, log = [*COMMAND, "search", self.study, "--out", self.out], (self.root / "log").open("a")
            self.driver = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, process_group=0)

    def until(self, condition):
        result = wait_for(lambda: self.driver.poll() is not None or condition(), 600)
        assert self.driver.poll() is None, f"the search ended early:\n{(self.root / 'log').read_text()[-2000:]}"
        self.family.update(psutil.Process(self.driver.pid).children(recursive=True))
        return result

    def hit(self):
        if self.driver is None and self.seen and self.rng.random() < 0.7:
            return self.damage_a_file()
        self.start()
        self.check_no_epoch_was_lost()
        self.until(lambda: self.epochs().keys() - self.seen.keys())
        time.sleep(self.rng.uniform(0, 1))
        self.check_no_epoch_was_lost()
        return self.rng.choices([self.fail_in_a_trial, self.kill_a_worker, self.signal, self.copy], [8, 2, 4, 1])[0]()

    def fail_in_a_trial(self):
        (self.root / "draft").write_text(fault := self.rng.choice(IN_A_TRIAL))
        (self.root / "draft").rename(self.root / "fault")
        self.until(lambda: not (self.root / "fault").exists())
        if fault == "hang":
            before = {trial.number: trial.seconds for trial in self.record().trials if trial.state == "running"}
            time.sleep(5)
            for trial in self.record().trials:
                if trial.state == "running" and trial.kind == "search" and before.get(trial.number) == trial.seconds:
                    drop_trial(self.out, trial.number)
        return fault

    def kill_a_worker(self):
        workers = self.until(lambda: [each for each in self.family if title(each).startswith("ray::JobRunner")])
        with suppress(psutil.NoSuchProcess):
            self.rng.choice(sorted(workers, key=lambda worker: worker.pid)).kill()
        return "a killed worker"

    def signal(self):
        name = self.rng.choice(SIGNALS)
        self.rng.choice([os.kill, os.killpg])(self.driver.pid, getattr(signal, name))
        assert self.driver.wait(120) == (-9 if name == "SIGKILL" else 130)
        self.driver = None
        return name

    def copy(self):
        """The search goes on in a copy that was made while it ran."""
        subprocess.run(["cp", "-r", self.out, self.root / "copy"], stderr=subprocess.DEVNULL)  # files vanish under it
        self.signal()
        self.excused |= {trial.training for trial in self.record().trials if trial.unfinished}
        shutil.rmtree(self.out)
        (self.root / "copy").rename(self.out)
        self.excused |= {trial.training for trial in self.record().trials if trial.unfinished}
        return "a live copy"

    def damage_a_file(self):
        pattern = self.rng.choice([each for each in FILES if any(self.out.glob(each))])
        path = self.rng.choice(sorted(self.out.glob(pattern)))
        trainings = self.record().trainings.values()
        self.excused |= {
            each.key for each in trainings if path.stem == each.key or path.parent.name in str(each.weights)
        }
        if self.rng.random() < 0.5:
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[: self.rng.randint(0, path.stat().st_size // 2)])
        return f"damaged {pattern}"

    def finish(self):
        self.start()
        assert self.driver.wait(1800) == 0, (self.root / "log").read_text()[-2000:]
        self.check_no_epoch_was_lost()
        record, (_, parent, runs) = Record.open(self.out), mlflow_runs(self.out)
        states = Counter(trial.state for trial in record.trials if trial.kind == "search")
        assert record.manifest.state == "finished" and states.total() == self.trials, states
        assert states["failed"] <= self.faults["no file"] + self.faults["exit"], states
        assert [(run.data.tags["trial"], run.data.tags["state"]) for run in runs] == [
            (str(trial.number), trial.state) for trial in record.trials
        ]
        assert "RUNNING" not in {run.info.status for run in [parent, *runs]}
        left = [title(process) for process in self.family if process.is_running() and title(process)]
        assert not left, left
        print(
            f"Survived {dict(self.faults)}.\n{self.trials} trials {dict(states)}, {len(runs)} MLflow runs. None of "
            f"{len(self.seen)} epochs of undamaged trainings was lost; none of {len(self.family)} processes is left."
        )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", "--kills", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background it is ignored, and drivers inherit that
with tempfile.TemporaryDirectory() as scratch:
    soak = Soak(Path(scratch), 4 * arguments.faults + 10, arguments.seed)
    try:
        for _ in range(arguments.faults):
            soak.faults[fault := soak.hit()] += 1
            print(f"{fault:32} {len(soak.seen)} epochs so far", flush=True)
        soak.finish()
    finally:
        if soak.driver:
            soak.driver.kill()

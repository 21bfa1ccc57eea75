"""A search in a bucket, on Ray nodes that share no folder."""

import os
import shlex
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import search
from cdcls.data import DataSpec, open_dataset
from search.exporting import write_best
from search.record import Record
from search.tracking.ui import viewing
from tests.clusters.studies import held_trials, write_held_study
from tests.system.clusters import loopback_cluster
from tests.toys import COMMAND, cli, run_here, wait_for, write_dataset

OUT = "s3://lab/runs/paper"


def outcomes(folder):
    return [(trial.scores, [point.losses for point in trial.curve]) for trial in Record.open(folder).trials]


def test_it_outlives_a_node_its_driver_and_an_outage_with_the_scores_of_a_local_run(on_request, s3, toys, tmp_path):
    gate, disk, log = tmp_path / "gate", tmp_path / "disk", tmp_path / "log"
    study = write_held_study(tmp_path / "study.yaml", toys, gate)
    data = {"source": toys.source, "targets.near": toys.near, "targets.far": toys.far}
    in_the_bucket = [f"--set={key}={s3.upload(folder, f'data/{folder.name}')}" for key, folder in data.items()]
    disk.mkdir()

    @contextmanager
    def driver_on_an_empty_disk():
        """No other process sees that disk."""
        command = shlex.join([*COMMAND, "search", str(study), "--out", OUT, "--address", cluster.address])
        script = f"mount -t tmpfs tmpfs {disk} && CDCLS_CACHE={disk} exec {command} {shlex.join(in_the_bucket)}"
        with log.open("w") as file, subprocess.Popen(["unshare", "--mount", "sh", "-c", script], stderr=file) as driver:
            try:
                yield driver
            finally:
                driver.kill()

    def until(condition):
        wait_for(lambda: condition() or driver.poll() is not None or time.sleep(1), 600)
        assert driver.poll() is None, log.read_text()

    def grow(name):
        return cluster.grow(num_cpus=1, environment={"CDCLS_CACHE": str(tmp_path / name)})

    with loopback_cluster() as cluster:
        doomed, _ = grow("first"), grow("second")
        with driver_on_an_empty_disk() as driver:
            until(lambda: len(held_trials(Path(OUT))) == 2)
            with viewing([Path(OUT)], write_best) as view:
                assert view.store.temporary and len(view.store.client().search_runs(view.experiments)) == 1 + 5
            cluster.remove_node(doomed, allow_graceful=False)
            until(lambda: "goes on from epoch 1" in log.read_text())
        grow("third")
        with driver_on_an_empty_disk() as driver:
            until(lambda: len(Record.open(Path(OUT)).manifest.launches) == 2 and len(held_trials(Path(OUT))) == 2)
            until(lambda: list(tmp_path.glob("third/studies/.worker*/**/optimizer-1.safetensors")))
            s3.tell("stop")
            gate.touch()
            until(lambda: "does not answer" in log.read_text())
            time.sleep(15)
            s3.tell("start")
            assert driver.wait(600) == 0, log.read_text()
    assert "Waiting up to" in log.read_text() and "lost its worker" not in log.read_text()
    assert not os.listdir(disk) and {"report.html", "report/trials.csv"} <= s3.names("runs/paper")
    assert "Best model" in Path(cli("report", OUT).out.strip()).read_text()

    resumed, unbroken = search.status(OUT), search.status(run_here(study, tmp_path / "local").folder)
    assert outcomes(Path(OUT)) == outcomes(tmp_path / "local")
    for key in ("state", "best_model", "comparisons"):
        assert resumed[key] == unbroken[key]


def test_a_dataset_of_more_objects_than_a_listing_has_room_for(on_request, s3, tmp_path):
    folder = write_dataset(tmp_path / "many", classes=2, per_class=505)
    stored, local = (open_dataset(DataSpec(path=path)) for path in (s3.upload(folder, "many"), str(folder)))
    assert (len(stored), stored.fingerprint) == (1010, local.fingerprint)

"""The command as users run it, on a local Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import search
from search.record import Record, is_study, read_manifest
from tests.toys import (
    COMMAND,
    ROOT,
    TUNE,
    cli,
    command,
    faulty,
    mlflow_runs,
    python_without,
    run_here,
    wait_for,
    write_study,
)

TWO_AT_A_TIME = {"resources.cpus": 1, "resources.max_concurrent": 2}


@pytest.fixture(scope="module")
def launched(toys, tmp_path_factory):
    """One search on one Ray for several tests: a worker dies in it, a GPU fails, and so does a trial.

    Every process is traced, in a network namespace of its own where the system allows one.
    """
    tmp_path = tmp_path_factory.mktemp("launched")
    sealed = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    sealed = sealed if subprocess.run([*sealed, "true"], capture_output=True).returncode == 0 else []
    trace, calls = tmp_path / "trace", "trace=bind,listen,connect,sendmmsg"
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-e", calls, "-o", trace] if shutil.which("strace") else []
    changes = TWO_AT_A_TIME | faulty("none", tmp_path / "died") | {"search.trials": 8, "search.sampler": "grid"}
    space = {"cls.block": [2, 3], "losses.test.options.fault": ["die once", "nan", "ecc", "none"]}
    study, out = write_study(tmp_path / "study.yaml", toys, changes, space=space, tune=TUNE), tmp_path / "out 100%"
    ended = command("search", study, "--out", out, "--json", prefix=[*sealed, *traced])
    return SimpleNamespace(out=out, ended=ended, status=json.loads(ended.stdout), trace=trace)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_search_stays_on_loopback(launched):
    trace = launched.trace.read_text()
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", trace)
    contacted = re.findall(r'(?:connect|sendmmsg)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace)
    assert len(listening) > 3 and len(contacted) > 3
    assert {*listening, *contacted} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_search_logs_the_truth(launched):
    out, ended, status = launched.out, launched.ended, launched.status
    assert status["state"] == "finished" and "left]" in ended.stderr
    client, parent, runs = mlflow_runs(out)
    assert len(runs) == len(status["trials"]) == 12
    for trial, run in zip(status["trials"], runs, strict=True):
        assert run.info.status == {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}[trial["state"]]
        assert (run.data.tags["state"], run.data.tags["mlflow.parentRunId"]) == (trial["state"], parent.info.run_id)
        assert run.data.metrics.get("score") == pytest.approx(trial["score"], abs=0.0051)
        assert [point.step for point in client.get_metric_history(run.info.run_id, "loss/total")] == [
            *range(1, trial["epochs"] + 1)
        ]
    assert runs[1].data.params["lr.domains"] == "1e-05" and "select/near/2-shot" in runs[1].data.metrics
    assert ("adapt.penalty" in runs[1].data.params) == (runs[1].data.params["adapt.method"] == "ridge")
    assert parent.data.tags["best.trial"] == str(status["best"]) and len(parent.inputs.dataset_inputs) == 3
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} == {"best.yaml", "export", "report.html"}
    assert not list(out.rglob("*.pkl"))


def test_short_trials_do_not_keep_a_new_worker_from_starting_and_ctrl_c_ends_them(toys, tmp_path):
    (workers := tmp_path / "workers").mkdir()
    term = {"function": "tests.terms:counting_workers", "options": {"folder": str(workers)}}
    changes = TWO_AT_A_TIME | {"trial.losses.test": term, "imports": [str(ROOT)], "search.trials": 200}
    study = write_study(tmp_path / "study.yaml", toys, changes, space={"train.lr": {"low": 1e-4, "high": 1e-2}})
    with subprocess.Popen([*COMMAND, "search", study, "--out", tmp_path / "out"], stderr=subprocess.DEVNULL) as driver:
        try:
            wait_for(lambda: len(list(workers.iterdir())) >= 3 or driver.poll() is not None)
            assert f"in use by process {driver.pid}" in cli("search", study, "--out", tmp_path / "out", status=2).err
        finally:
            driver.send_signal(signal.SIGINT)
    assert len(list(workers.iterdir())) >= 3
    assert (driver.returncode, search.status(tmp_path / "out")["state"]) == (130, "interrupted")


def test_a_thread_that_collects_garbage_does_not_crash_rays_shutdown():
    """In a search, that thread is MLflow's, and the garbage is what Tune leaves behind."""
    code = """
import gc, threading, time
from search.runner.local import ResourceBundle, local_ray

def litter(cycles):
    while cycles:
        cycles.pop()
        junk = [[] for _ in range(9000)]
        time.sleep(0.0005)

with local_ray(ResourceBundle(1, 0)):
    import ray
    gc.set_threshold(700, 1, 1)
    gc.collect()
    gc.freeze()
    cycles = [[ray.put(number)] for number in range(3000)]
    [cycle.append(cycle) for cycle in cycles]
    threading.Thread(target=litter, args=[cycles], daemon=True).start()
    time.sleep(0.2)
print(gc.isenabled())
"""
    assert python_without([], code).endswith("True\n")


def is_alive(process):
    return process.is_running() and process.status() != "zombie"


def test_every_signal_leaves_a_study_that_the_same_command_finishes(toys, tmp_path):
    """Each goes to the process group, as `timeout` sends it. In the first launch, a hanging trial is dropped.

    Under Tune, SIGUSR1 is given SIGTERM's handler, so it stands for both.
    """
    gate, out = tmp_path / "gate", tmp_path / "out"
    changes = faulty("hold", gate) | {"resources.max_concurrent": 1}
    changes |= {"search.trials": 2, "search.sampler": "grid", "search.early_stopping": "none"}
    study = write_study(tmp_path / "study.yaml", toys, changes, space={"cls.block": [2, 3]})

    def held(launches, number):
        record = Record.open(out) if is_study(out) else None
        trials = record.trials[number : number + 1] if record and len(record.manifest.launches) == launches else []
        return [(trial.state, len(trial.curve)) for trial in trials] == [("running", 1)]

    for launch, stop in enumerate([signal.SIGUSR1, signal.SIGKILL], start=1):
        arguments = [*COMMAND, "search", study, "--out", out]
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL, process_group=0) as driver:
            try:
                if launch == 1:
                    wait_for(lambda: held(1, 3))
                    cli("drop", out, "--trial", 3)
                wait_for(lambda launch=launch: held(launch, 4))
                assert search.status(out)["state"] == "running"
                family = psutil.Process(driver.pid).children(recursive=True)
            finally:
                os.killpg(driver.pid, stop)
            assert driver.wait(120) == (-9 if stop == signal.SIGKILL else 130)
        wait_for(lambda family=family: not any(map(is_alive, family)), seconds=40)  # alone, Ray's agents stay for 60
        assert read_manifest(out).state == ("running" if stop == signal.SIGKILL else "interrupted")
        status = search.status(out)
        assert [each["state"] for each in [status, *status["trials"][3:]]] == ["interrupted", "dropped", "interrupted"]

    gate.touch()
    broken, unbroken = (
        run_here(study, out, views=True),
        run_here(study, tmp_path / "unbroken", "space={cls.block: [3]}"),
    )
    np.testing.assert_equal(*(load_file(each.weights_of(each.trials[-1])) for each in (broken, unbroken)))
    assert broken.trials[-1].images == unbroken.trials[-1].images
    assert [run.info.status for run in mlflow_runs(out)[2]] == [*["FINISHED"] * 3, "KILLED", "FINISHED"]


def test_a_killed_worker_is_replaced_and_a_failure_is_shown(launched):
    trials = [trial for trial in launched.status["trials"] if trial["kind"] == "search"]
    revived = launched.status["trials"][
        int(re.search(r"Trial (\d+) lost its worker, .* epoch 1", launched.ended.stderr)[1])
    ]
    assert revived["params"]["losses.test.options.fault"] == "die once" and (revived["state"], revived["epochs"]) == (
        "complete",
        3,
    )
    assert re.search(r"lost its worker \(The GPU failed.*ECC.* epoch 1", launched.ended.stderr)
    assert {trial["state"] for trial in trials[2::4]} <= {"complete", "pruned"}
    run = mlflow_runs(launched.out)[2][trials[1]["number"]]
    assert (trials[1]["state"], run.info.status) == ("failed", "FAILED") and "NaN" in run.data.tags["error"]


def test_a_full_disk_stops_a_search_that_resumes_once_there_is_space(toys, tmp_path):
    changes = faulty("full", tmp_path / "fixed") | {"resources.max_concurrent": 1, "trial.train.epochs": 1}
    study, out = write_study(tmp_path / "study.yaml", toys, changes), tmp_path / "out"
    assert "The disk is full" in command("search", study, "--out", out, status=1).stderr
    assert search.status(out)["state"] == "interrupted"
    (tmp_path / "fixed").touch()
    assert [trial.state for trial in run_here(study, out).trials] == ["complete"] * 9

"""Joining a real Ray cluster of several nodes. Its GPUs exist only in Ray's count, so trials need CDCLS_DEVICE=cpu."""

import os
import re
import shutil
import socket
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import search
from search.record import Record, is_study
from search.runner.local import ResourceBundle, local_ray
from tests.clusters.studies import held_trials, write_held_study
from tests.system.clusters import loopback_cluster
from tests.toys import COMMAND, ROOT, cli, wait_for, write_study

ON_GPUS = {"resources.gpus": 0.5, "resources.cpus": 1, "trial.train.precision": "auto"}


@pytest.fixture(scope="module")
def head():
    with loopback_cluster(num_cpus=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(head):
    yield head
    for node in list(head.worker_nodes):
        head.remove_node(node)


@contextmanager
def driving(study, out, log, cluster, **variables):
    command = [*COMMAND, "search", study, "--out", out, "--address", cluster.address]
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=os.environ | variables) as driver,
    ):
        try:
            yield driver
        finally:
            driver.kill()


def with_other_code(folder):
    """The environment of a node whose cdcls has the driver's version number, and one more line."""
    shutil.copytree(ROOT / "cdcls", folder / "cdcls")
    with (folder / "cdcls/hardware.py").open("a") as source:
        source.write("STALE = True\n")
    (folder / "sitecustomize.py").write_text("import cdcls")  # before Ray puts the driver's folders on the path
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def test_a_local_ray_needs_no_home_and_leaves_other_clusters_tokens_alone(cluster, tmp_path):
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        with local_ray(ResourceBundle(1, 0)):
            assert ray.get(ray.remote(lambda: 1).remote()) == 1
    assert not list(tmp_path.iterdir())
    with ray.init(address=cluster.address):
        assert ray.cluster_resources()["CPU"] == 1


def test_missing_gpus_are_refused_or_waited_for_until_the_time_is_up(cluster, toys, tmp_path, monkeypatch):
    out = tmp_path / "out"
    command = ["search", write_study(tmp_path / "study.yaml", toys, ON_GPUS), "--out", out]
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    assert "has no GPU" in cli(*command, status=2).err and not out.exists()

    command += ["--set", "resources.autoscale=true", "--set", "search.time=3s"]
    planned = cli(*command, "--dry-run").out
    assert re.search(r"\) +1 +0 +not checked", planned) and "on this machine's" in planned
    ended = cli(*command, "--json")
    assert "Waiting for a node with 1 CPU and 0.5 GPUs" in ended.err and "has run for search.time" in ended.err
    assert (ended.json()["state"], ended.json()["trials"]) == ("interrupted", [])


def test_trials_share_gpus_and_a_bucket_on_nodes_that_come_late_are_unfit_or_die(cluster, s3, toys, tmp_path):
    gate, out, log = tmp_path / "gate", Path("s3://lab/out"), tmp_path / "log"
    changes = ON_GPUS | {"resources.autoscale": True, "search.trials": 4, "targets.far": s3.upload(toys.far, "far")}
    changes["trial.losses.chatty.function"] = "tests.system.chatty:term"
    study = write_held_study(tmp_path / "study.yaml", toys, gate, changes)

    with driving(study, out, log, cluster, CDCLS_DEVICE="cpu", CDCLS_GREETING="hello") as driver:

        def until(condition):
            wait_for(lambda: condition() or driver.poll() is not None)
            assert driver.poll() is None, log.read_text()

        until(lambda: "Waiting for a node" in log.read_text())
        doomed = cluster.grow(num_cpus=4, num_gpus=1)
        until(lambda: len(held_trials(out)) == 2)
        in_flight = [trial for trial in Record.open(out).trials if trial.state == "running"]
        assert len(in_flight) == 2 + 1  # the cores would allow four; one is there to ask for a new node

        stale = cluster.grow(num_cpus=1, num_gpus=1, environment=with_other_code(tmp_path / "stale"))
        until(lambda: "No trial will run on it" in log.read_text())
        other = cluster.grow(num_cpus=1, num_gpus=1, environment={"CDCLS_CACHE": str(tmp_path / "other")})
        until(lambda: len(held_trials(out)) == 3)
        nodes = Counter(trial.nodes[-1][-9:-1] for trial in held_trials(out))
        assert nodes == {doomed.node_id[:8]: 2, other.node_id[:8]: 1}

        cluster.remove_node(doomed, allow_graceful=False)
        until(lambda: log.read_text().count("goes on from epoch 1") == 2)
        gate.touch()
        assert driver.wait(300) == 0

    status = search.status(out)
    assert status["state"] == "finished" and [trial["state"] for trial in status["trials"]] == ["complete"] * 7
    assert not any(stale.node_id[:8] in node for trial in status["trials"] for node in trial["nodes"])
    relayed = re.findall("A worker on .*", log.read_text())
    assert len(relayed) == 2 and "the greeting is hello" in relayed[0] and "this term does nothing" in relayed[1]

    cluster.remove_node(other)
    refused = cli("search", study, "--out", tmp_path / "second", "--address", cluster.address, status=2).err
    assert f"({stale.node_id[:8]}): its cdcls (checksum" in refused and not is_study(tmp_path / "second")


def test_an_address_without_a_cluster_is_refused_at_once(toys, tmp_path):
    study = write_study(tmp_path / "study.yaml", toys)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        ended = cli("search", study, "--out", tmp_path / "out", "--address", address, status=2)
    assert f"No Ray cluster answers at {address}" in ended.err

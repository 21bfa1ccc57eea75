import json
import shutil
import socket
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest
import yaml

import search
from cdcls import InputError
from search.record import is_study
from search.runner.worker import check_machine
from tests.system.clusters import loopback_cluster
from tests.toys import COMMAND, ROOT, cli, command, faulty, launch_here, wait_for, write_study

HELD = {"search.early_stopping": "none", "search.sampler": "random"}
NO_CLUSTERS = {"domains.orth_weight": {"low": 1, "high": 10}}


@contextmanager
def driving(study, out, cluster):
    with (
        (out.parent / "log").open("w") as log,
        subprocess.Popen([*COMMAND, "search", study, "--out", out, "--address", cluster.address], stderr=log) as driver,
    ):
        try:
            yield driver
        finally:
            driver.kill()


def held_trials(out):
    trials = search.status(out)["trials"] if is_study(out) else []
    return [trial for trial in trials if (trial["kind"], trial["state"], trial["epochs"]) == ("search", "running", 1)]


def test_trials_share_gpus_spread_over_nodes_and_outlive_a_node(toys, tmp_path):
    changes = faulty("hold", tmp_path / "gate") | HELD | {"resources.gpus": 0.5, "resources.cpus": 1}
    study, out = write_study(tmp_path / "study.yaml", toys, changes, space=NO_CLUSTERS), tmp_path / "out"
    with loopback_cluster() as cluster:
        doomed, other = (cluster.grow(num_cpus=4, num_gpus=1) for _ in range(2))
        with driving(study, out, cluster) as driver:
            wait_for(lambda: len(held_trials(out)) == 4)
            trials = search.status(out)["trials"]
            assert len(trials) == 3 + 4  # the cores would allow eight, and the sampler is not asked ahead
            assert Counter(trial["nodes"][0][-9:-1] for trial in trials[3:]) == {
                doomed.node_id[:8]: 2,
                other.node_id[:8]: 2,
            }
            cluster.remove_node(doomed, allow_graceful=False)
            wait_for(lambda: (tmp_path / "log").read_text().count("goes on from epoch 1") == 2)
            (tmp_path / "gate").touch()
            assert driver.wait(300) == 0
    status = search.status(out)
    assert status["state"] == "finished" and [trial["state"] for trial in status["trials"]] == ["complete"] * 9


def test_gpus_are_waited_for_and_a_late_node_is_checked(toys, tmp_path):
    study, out = (
        write_study(tmp_path / "study.yaml", toys, {"resources.gpus": 1, "search.trials": 2}, space=NO_CLUSTERS),
        tmp_path / "out",
    )
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "sitecustomize.py").write_text("import cdcls; cdcls.__version__ = '0.0.1'")
    with loopback_cluster(num_cpus=1) as cluster:
        assert "has no GPU" in command("search", study, "--out", out, status=2, RAY_ADDRESS=cluster.address).stderr
        study.write_text(study.read_text().replace("resources:", "resources:\n  autoscale: true"))
        with driving(study, out, cluster) as driver:
            wait_for(lambda: is_study(out) and search.status(out)["trials"])
            stale = cluster.grow(num_cpus=1, num_gpus=1, environment={"PYTHONPATH": str(tmp_path / "old")})
            wait_for(lambda: "No trial will run on it" in (tmp_path / "log").read_text())
            sound = cluster.grow(num_cpus=1, num_gpus=1)
            assert driver.wait(300) == 0
        trials = search.status(out)["trials"]
        assert {node[-9:-1] for trial in trials for node in trial["nodes"]} == {sound.node_id[:8]}
        assert not any(trial["error"] for trial in trials)
        refused = command("search", study, "--out", tmp_path / "second", "--address", cluster.address, status=2).stderr
        assert stale.node_id[:8] in refused and "cdcls is 0.0.1 here" in refused


def test_a_node_is_checked_for_the_folder_the_weights_and_the_data(toys, tmp_path):
    shutil.copytree(toys.far, tmp_path / "far")
    out = tmp_path / "out"
    launch = launch_here(write_study(tmp_path / "study.yaml", toys, {"targets.far": str(tmp_path / "far")}), out)[
        1
    ].launch
    assert check_machine(str(out), launch, gpu=False) is None
    with pytest.raises(InputError, match="but a copy"):
        check_machine(str(out), "another launch", gpu=False)
    for path, message in [
        (tmp_path / "far/class0", "other images"),
        (out / "backbones", "safetensors is missing"),
        (out, "missing or read-only"),
    ]:
        shutil.rmtree(path)
        with pytest.raises(InputError, match=message):
            check_machine(str(out), launch, gpu=False)


def test_an_address_without_a_cluster_is_refused_at_once(toys, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        ended = cli(
            "search",
            write_study(tmp_path / "study.yaml", toys),
            "--out",
            tmp_path / "out",
            "--address",
            address,
            status=2,
        )
    assert f"No Ray cluster answers at {address}" in ended.err


def test_cluster_yaml_is_valid_pinned_and_closed(monkeypatch):
    import ray
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())
    resolved = json.dumps(config)
    assert "0.0.0.0" not in resolved and "latest" not in resolved and "ray-wheels" not in resolved
    for file in ("cluster.yaml", "deploy/Dockerfile", "deploy/rayjob.yaml", "constraints.txt"):
        assert ray.__version__[:4] in (ROOT / file).read_text()


@pytest.mark.parametrize(
    ("driver", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 2", 2, False),
        ("trap 'exit 130' USR1; kill -USR1 $PPID; while :; do sleep 0.1; done", 130, True),
    ],
)
def test_the_slurm_script_requeues_only_after_a_warning(tmp_path, driver, status, requeued):
    for name, body in {"cdcls": f"sleep 0.5; {driver}", "scontrol": f"touch {tmp_path}/requeued"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    ended = subprocess.run(
        ["bash", ROOT / "deploy/slurm.sbatch"],
        env={"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "1"},
        timeout=60,
    )
    assert (ended.returncode, (tmp_path / "requeued").exists()) == (status, requeued)

"""What makes a node unfit, and which nodes a cluster is going to have."""

import os
import re
import shutil

import pytest
import torch
import yaml

from cdcls import InputError
from search.runner import node_check
from search.runner.cluster import Autoscaler
from search.runner.node_check import DriverEnvironment, check_node, code_digest
from search.runner.worker import Worker
from tests.system.clusters import loopback_cluster
from tests.toys import ROOT, cli, launch_here, needs_cuda, write_study

needs_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs a machine without a GPU"
)


def test_a_node_is_checked_for_the_code_the_folder_the_weights_and_the_data(toys, tmp_path):
    shutil.copytree(toys.far, tmp_path / "far")
    out = tmp_path / "out"
    _, worker = launch_here(write_study(tmp_path / "study.yaml", toys, {"targets.far": str(tmp_path / "far")}), out)

    def problem(code=None, witness="study.json"):
        driver_env = DriverEnvironment(code=code or code_digest(), variables={}, gpu=False)
        return check_node(driver_env.model_dump_json(), worker.manifest.model_dump_json(), str(out / witness)).problem

    assert problem() is None
    assert "differs from the one that started the study" in problem(code="older")
    assert "storage that every node shares" in problem(witness="only on the driver's disk")
    shutil.rmtree(tmp_path / "far/class0")
    assert "other images" in problem()

    with pytest.raises(InputError, match="only a copy"):
        Worker(out, "another launch")
    shutil.rmtree(out / "backbones")
    with pytest.raises(InputError, match="safetensors is missing"):
        worker.backbone(worker.manifest.study.trial)


def test_a_nodes_own_variables_stand(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CDCLS_CACHE": "the node's"})
    DriverEnvironment(
        code="", variables={"CDCLS_CACHE": "the driver's", "CDCLS_CUDA_GRAPHS": "0"}, gpu=False
    ).set_variables()
    assert os.environ == {"CDCLS_CACHE": "the node's", "CDCLS_CUDA_GRAPHS": "0"}


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("Torch not compiled with CUDA enabled", "a build of PyTorch for CUDA"),
        ("Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU", "container toolkit"),
        ("The NVIDIA driver on your system is too old (found version 12020). Please update", "that this driver has"),
        ("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors", "V100"),
        ("CUDA error: uncorrectable ECC error encountered", "nvidia-smi"),
    ],
)
def test_each_way_in_which_a_gpu_fails_has_its_remedy(error, remedy):
    explanation = node_check.explained(error)
    assert error[:30] in explanation and remedy in explanation and "\n" not in explanation


@needs_cuda
def test_a_real_gpu_passes():
    assert node_check.gpu_problem() is None


def test_the_step_that_tries_a_gpu_is_sound():
    assert node_check.takes_a_step(torch.device("cpu"))


@needs_no_gpu
def test_a_machine_with_a_gpu_that_pytorch_cannot_use_is_refused(toys, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # it counts without CUDA, so even under an old driver
    study = write_study(tmp_path / "study.yaml", toys, {"resources.gpus": "auto"})
    refused = cli("train", study, "--out", tmp_path / "out", status=2).err
    assert "cannot train on the GPU" in refused and "resources.gpus: 0" in refused and not (tmp_path / "out").exists()


@needs_no_gpu
def test_a_dry_run_lists_the_nodes_and_times_its_steps_on_a_fit_one(on_request, toys, tmp_path):
    study = write_study(tmp_path / "study.yaml", toys, {"resources.gpus": 0.5, "resources.cpus": 1})
    with loopback_cluster() as cluster:
        fit = cluster.grow(num_cpus=2, num_gpus=1, environment={"CDCLS_DEVICE": "cpu"}).node_id[:8]
        unfit = cluster.grow(num_cpus=2, num_gpus=1).node_id[:8]
        printed = cli("search", study, "--out", tmp_path / "out", "--address", cluster.address, "--dry-run").out

    assert re.search(rf"\({fit}\) +2 +1 .*\(cpu\) +(fp32|bf16) +fit\n", printed)
    assert re.search(rf"\({unfit}\) +2 +1 +unfit\n", printed)
    assert re.search(rf"\({unfit}\): PyTorch .* cannot train on the GPU: .* Install a ", printed)
    assert "2 at a time" in printed and re.search(rf"Times come from .*\({fit}\)", printed)
    assert list(tmp_path.iterdir()) == [study]


def test_a_missing_compiler_is_remarked_on(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "C compiler" in node_check.compiler_remark()


@pytest.mark.parametrize(
    ("file", "expected"),
    [("cluster.yaml", Autoscaler(((8, 1),), 1, True)), ("deploy/lab.yaml", Autoscaler(((0, 0),), 2, False))],
)
def test_aws_grows_and_a_lab_has_its_machines(file, expected):
    from ray.autoscaler._private.util import prepare_config

    assert Autoscaler.of(prepare_config(yaml.safe_load((ROOT / file).read_text()))) == expected

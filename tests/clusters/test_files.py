"""The quick checks of the deployment files."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.clusters.manual import filled
from tests.toys import ROOT

RAY_JOB = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())


@pytest.mark.parametrize("file", ["cluster.yaml", "deploy/lab.yaml"])
def test_a_file_for_ray_up_is_valid_and_inherits_no_open_default(file, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load(filled((ROOT / file).read_text(), {"REPLACE_WITH_": ""})))
    validate_config(config)
    resolved = json.dumps(config)
    assert "0.0.0.0" not in resolved and "latest" not in resolved and "ray-wheels" not in resolved


@pytest.mark.parametrize("file", ["cluster.yaml", "deploy/Dockerfile", "deploy/rayjob.yaml", "docs/clusters.md"])
def test_rays_version_is_the_pinned_one(file):
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    assert pins["ray"] in (ROOT / file).read_text()


def closed(schema):
    """Kubernetes drops or refuses a field that its schema does not name."""
    if "properties" in schema:
        properties = {name: closed(part) for name, part in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    return schema


def test_the_ray_job_passes_kuberays_schema():
    if not (path := os.environ.get("KUBERAY_SCHEMA")):
        pytest.skip("needs $KUBERAY_SCHEMA to name KubeRay's ray.io_rayjobs.yaml")
    definition = yaml.load(Path(path).read_bytes(), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{each['name']}": each["schema"] for each in definition["versions"]}
    validator = jsonschema.Draft4Validator(closed(versions[RAY_JOB["apiVersion"]]["openAPIV3Schema"]))
    validator.validate(RAY_JOB)
    misspelt = json.loads(json.dumps(RAY_JOB).replace("serviceAccountName", "serviceaccountname"))
    assert not validator.is_valid(misspelt)


def test_the_ray_job_has_a_token_and_room_for_its_cache_and_needs_no_volume():
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"]
    assert "volume" not in json.dumps(RAY_JOB)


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
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "1", "CDCLS_CACHE": str(tmp_path)}
    ended = subprocess.run(["bash", ROOT / "deploy/slurm.sbatch"], env=environment, timeout=60)
    assert (ended.returncode, (tmp_path / "requeued").exists()) == (status, requeued)

"""What a node of a joined cluster is checked for. All of this runs on that node."""

import hashlib
import json
import os
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from cdcls import hardware
from cdcls.digests import digest
from cdcls.errors import InputError
from cdcls.plugins import use_imports
from search.record import Manifest
from search.runner.gpus import compiler_remark, gpu_problem
from search.runner.worker import check_code, same_dataset


class NodeCheck(NamedTuple):
    device: str = ""
    precision: str = ""  # what `auto` comes to there
    problem: str | None = None  # why no trial can run there
    remark: str | None = None  # why trials will be slower there


class DriverEnvironment(BaseModel):
    """What the driver tells each of its processes on the nodes."""

    code: str
    variables: dict[str, str]
    gpu: bool
    usable_nodes: list[str] = []  # the ids of those that have passed their check

    def set_variables(self) -> None:
        """Set those of the driver's environment variables that the node has not set itself."""
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)

    def check_machine(self) -> None:
        if (code := code_digest()) != self.code:
            raise InputError(
                f"its cdcls (checksum {code}) differs from the one that started the study ({self.code}). Install the "
                "same on every node."
            )
        if self.gpu and (problem := gpu_problem()):
            raise InputError(problem)


def code_digest() -> str:
    """A hash of this installation's source. The version number stays the same through many changes."""
    sources = {}
    for package in ("cdcls", "search"):
        folder = Path(import_module(package).__path__[0])
        for path in folder.rglob("[!.]*.py"):
            sources[path.relative_to(folder.parent).as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digest(sources)


def check_node(environment_json: str, manifest_json: str, marker: str) -> NodeCheck:
    """Check that this node can run the study's trials.

    `marker` is a file that the driver has just made where the study's folder is, or will be.
    """
    driver_env = DriverEnvironment.model_validate_json(environment_json)
    driver_env.set_variables()
    try:
        driver_env.check_machine()
        _check_study(Manifest.model_validate(json.loads(manifest_json)), Path(marker))
        device = hardware.pick_device(None if driver_env.gpu else "cpu")
    except InputError as error:
        return NodeCheck(problem=str(error))
    remark = compiler_remark() if device.type == "cuda" else None
    return NodeCheck(hardware.describe(device), hardware.resolve_precision("auto", device), remark=remark)


def _check_study(manifest: Manifest, marker: Path) -> None:
    if not marker.exists() or not os.access(marker.parent, os.W_OK):
        raise InputError(
            f"on this node, {marker.parent} is missing, read-only, or another folder than the one that the study was "
            "started in. Put --out on storage that every node shares."
        )
    study = manifest.study
    if study.source and manifest.source:
        same_dataset(study.source, manifest.source, as_source=True)
    for name, spec in study.targets.items():
        same_dataset(spec, manifest.targets[name])
    use_imports(study.imports)
    for reference, digests in manifest.code.items():
        check_code(reference, digests)

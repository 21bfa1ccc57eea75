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
from search.record import Head
from search.runner.gpus import compiler_remark, gpu_problem
from search.runner.worker import check_code, same_dataset


class Fitness(NamedTuple):
    device: str = ""
    precision: str = ""  # what `auto` comes to there
    problem: str | None = None  # why no trial can run there
    remark: str | None = None  # why trials will be slower there


class Briefing(BaseModel):
    """What the driver tells each of its processes on the nodes."""

    code: str
    variables: dict[str, str]
    gpu: bool
    fit: list[str] = []  # the nodes that have passed

    def set_variables(self) -> None:
        """A node's own stand, since it knows its disks and devices best."""
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)

    def check_machine(self) -> None:
        if (code := code_digest()) != self.code:
            raise InputError(
                f"its cdcls is other code ({code}) than the driver's ({self.code}). Install the same on every node."
            )
        if self.gpu and (problem := gpu_problem()):
            raise InputError(problem)


def code_digest() -> str:
    """Of this installation's source. Its version number stays the same through many changes."""
    sources = {}
    for package in ("cdcls", "search"):
        folder = Path(import_module(package).__path__[0])
        for path in folder.rglob("[!.]*.py"):
            sources[path.relative_to(folder.parent).as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digest(sources)


def examine(briefing_json: str, head_json: str, witness: str) -> Fitness:
    """`witness` is a file that the driver has just made where the study's folder is, or will be."""
    briefing = Briefing.model_validate_json(briefing_json)
    briefing.set_variables()
    try:
        briefing.check_machine()
        _check_study(Head.model_validate(json.loads(head_json)), Path(witness))
        device = hardware.pick_device(None if briefing.gpu else "cpu")
    except InputError as error:
        return Fitness(problem=str(error))
    remark = compiler_remark() if device.type == "cuda" else None
    return Fitness(hardware.describe(device), hardware.resolve_precision("auto", device), remark=remark)


def _check_study(head: Head, witness: Path) -> None:
    if not witness.exists() or not os.access(witness.parent, os.W_OK):
        raise InputError(
            f"{witness.parent} is missing there, read-only, or not the driver's. "
            "Put --out on storage that every node shares."
        )
    study = head.study
    if study.source and head.source:
        same_dataset(study.source, head.source, as_source=True)
    for name, spec in study.targets.items():
        same_dataset(spec, head.targets[name])
    use_imports(study.imports)
    for reference, digests in head.code.items():
        check_code(reference, digests)

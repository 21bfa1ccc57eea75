"""What a node of a joined cluster is checked for. All of this runs on that node."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch.nn import functional as F

from cdcls import hardware
from cdcls.bucket import bucket_of
from cdcls.errors import InputError
from cdcls.plugins import use_imports
from cdcls.storage import digest
from search.record import Manifest
from search.record.datasets import same_dataset
from search.runner.worker import check_code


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
    if bucket := bucket_of(marker):
        bucket.list(marker.parent, recursive=False)
    elif not marker.exists() or not os.access(marker.parent, os.W_OK):
        raise InputError(
            f"on this node, {marker.parent} is missing, read-only, or another folder than the one that the study was "
            "started in. Put --out in a bucket, or on storage that every node shares."
        )
    study = manifest.study
    if study.source and manifest.source:
        same_dataset(study.source, manifest.source, as_source=True)
    for name, spec in study.targets.items():
        same_dataset(spec, manifest.targets[name])
    use_imports(study.imports)
    for reference, digests in manifest.code.items():
        check_code(reference, digests)


# Whether this machine's NVIDIA GPUs can train, found by a real step on each.
# The step runs in a process of its own, which takes its CUDA contexts with it when it ends, and may crash.

_REMEDIES = {  # by a part of PyTorch's message
    "not compiled with CUDA": "Install a build of PyTorch for CUDA.",
    "no NVIDIA driver": "Install a driver for CUDA {cuda}. A container needs NVIDIA's container toolkit on its host.",
    "too old": "Install a driver for CUDA {cuda}, or a build of PyTorch for the CUDA that this driver has.",
    "no kernel image": "Install a build of PyTorch for this GPU. Those for CUDA 12.6 still serve V100 and P100.",
}
_OTHERWISE = "Check the GPU with nvidia-smi, and that no other job holds it."


def gpu_problem() -> str | None:
    """Why this machine's GPUs cannot train and what to install, or None if they can."""
    if os.environ.get("CDCLS_DEVICE") == "cpu" or torch.backends.mps.is_available():
        return None
    ended = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True, errors="replace")
    if ended.returncode == 0:
        return None
    return explained(ended.stdout.strip() or f"the step ended with status {ended.returncode}")


def explained(error: str) -> str:
    remedy = next((remedy for symptom, remedy in _REMEDIES.items() if symptom in error), _OTHERWISE)
    cause = error.partition("\n")[0].partition(". Please")[0].rstrip(".")
    return f"PyTorch {torch.__version__} cannot train on the GPU: {cause}. {remedy.format(cuda=torch.version.cuda)}"


def compiler_remark() -> str | None:
    """A note if this machine lacks what Triton needs to compile."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    return "Long trainings will be slower, because torch.compile lacks a C compiler or Python's headers. Install both."


def takes_a_step(device: torch.device) -> bool:
    """Run the kinds of kernel that a ViT's training needs: PyTorch's own, cuDNN's and cuBLAS's."""
    images = torch.ones(2, 3, 16, 16, device=device)
    patches = torch.nn.Conv2d(3, 32, kernel_size=4, stride=4, device=device)
    tokens = patches(images).flatten(2).mT.unsqueeze(1).contiguous()
    loss = (F.scaled_dot_product_attention(tokens, tokens, tokens) @ tokens.mT).mean()
    loss.backward()
    torch.optim.AdamW(patches.parameters(), fused=True).step()
    return bool(patches.weight.isfinite().all())


if __name__ == "__main__":
    try:
        torch.cuda.init()
        for index in range(torch.cuda.device_count()):
            if not takes_a_step(torch.device("cuda", index)):
                raise FloatingPointError(f"a step on GPU {index} gave NaN")
    except Exception as error:
        print(error)
        sys.exit(1)

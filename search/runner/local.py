"""A Ray of our own on this machine, which listens on loopback only and contacts nothing."""

import gc
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import joblib
import torch

from cdcls import hardware
from search.runner import janitor
from search.runner.resources import Size

QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # would copy the working directory, data and all, to every worker
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the record is the checkpoint
    "TUNE_MAX_PENDING_TRIALS_PG": "1024",  # the searcher knows how many trials fit
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
}


def local_size() -> Size:
    """What this process may use, under SLURM, a container's limits and CUDA_VISIBLE_DEVICES."""
    device = hardware.pick_device()
    cores = joblib.cpu_count()
    if allocated := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        cores = min(cores, int(allocated))  # not every site binds a job to its cores
    return Size(cores, {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": 0}[device.type])


@contextmanager
def local_ray(size: Size) -> Iterator[None]:
    # Read when Ray is imported. It binds every service to loopback, and so would prevent joining a cluster.
    with environment(QUIET_RAY | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}), _watched_folder() as folder:
        import ray
        from ray._private import node, ray_constants

        # The dashboard's process asks cloud metadata addresses where it runs, whatever the switches say.
        no_dashboard = _replaced(node.Node, "start_api_server", lambda *arguments, **options: None)
        with no_dashboard, _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
            try:
                ray.init(
                    address="local",
                    num_cpus=int(size.cpus),
                    num_gpus=int(size.gpus),
                    include_dashboard=False,
                    object_store_memory=100 * 2**20,  # only small messages pass through it
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=folder,
                )
                yield
            finally:
                leave_ray()


def leave_ray() -> None:
    """Ray ends the whole process if another thread collects one of its references while it shuts down."""
    import ray

    collecting = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if collecting:
            gc.enable()


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Also undoes what Ray sets meanwhile."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _watched_folder() -> Iterator[str]:
    """Ray's temporary folder, and a janitor who clears up after it even if this process is killed."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    short_enough = len(parent) < 25 and os.path.isdir(parent)  # for the paths of Ray's sockets
    folder = tempfile.mkdtemp(prefix="cdcls-", dir=parent if short_enough else "/tmp")
    command = [sys.executable, "-P", str(Path(janitor.__file__)), folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True),
        environment({janitor.MARK: folder}),
    ):
        yield folder

"""A Ray of our own on this machine, which listens on loopback only and contacts nothing."""

import gc
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch

from cdcls import hardware
from search.runner import janitor
from search.runner.ray_defaults import (
    OBJECT_STORE_BYTES,
    QUIET_RAY,
    environment,
    in_own_sessions,
    replaced,
    without_dashboard,
)
from search.runner.resources import ResourceBundle


def local_resources() -> ResourceBundle:
    """What this process may use, under SLURM, a container's limits and CUDA_VISIBLE_DEVICES."""
    cores = joblib.cpu_count()
    if allocated := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        cores = min(cores, int(allocated))  # not every site binds a job to its cores
    if hardware.pick_device().type == "mps":
        return ResourceBundle(cores, 1)
    if os.environ.get("CDCLS_DEVICE") == "cpu":
        return ResourceBundle(cores, 0)
    gpus = torch.cuda.device_count()  # also those that PyTorch cannot use, so that the user is told
    return ResourceBundle(cores, gpus)


def local_threads() -> float:
    """How many threads a training in this process uses: every core, or fewer under OMP_NUM_THREADS."""
    cores, asked = local_resources().cpus, os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


@contextmanager
def local_ray(size: ResourceBundle) -> Iterator[None]:
    # Read when Ray is imported. It binds every service to loopback, and so would prevent joining a cluster.
    with environment(QUIET_RAY | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}), _watched_folder() as folder:
        import ray
        from ray._private import ray_constants

        with _own_token(), without_dashboard(), in_own_sessions(), replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
            try:
                ray.init(
                    address="local",
                    num_cpus=int(size.cpus),
                    num_gpus=int(size.gpus),
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=folder,
                )
                yield
            finally:
                leave_ray()


def leave_ray() -> None:
    """Shut Ray down safely. It ends the process if another thread collects one of its references meanwhile."""
    import ray

    collecting = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _own_token() -> Iterator[None]:
    """Give Ray an authentication token. It would write one into the home folder, which may be read-only."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    forget_token = AuthenticationTokenLoader.instance().reset_cache  # this process may use other clusters too
    forget_token()
    try:
        with environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            yield
    finally:
        forget_token()


@contextmanager
def _watched_folder() -> Iterator[str]:
    """Ray's temporary folder, and a janitor who clears up after it even if this process is killed."""
    folder = janitor.new_folder()
    command = [sys.executable, "-P", janitor.__file__, folder]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True),
        environment(janitor.marks(folder)),
    ):
        yield folder

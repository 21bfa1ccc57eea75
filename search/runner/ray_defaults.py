"""Switching off Ray's telemetry, dashboard and other unwanted defaults while we use it."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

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
OBJECT_STORE_BYTES = 100 * 2**20  # only small messages pass through it


def without_dashboard() -> AbstractContextManager[None]:
    """Keep Ray from starting its dashboard, which queries cloud metadata addresses whatever the switches say."""
    from ray._private.node import Node

    return replaced(Node, "start_api_server", lambda *arguments, **options: None)


def in_own_sessions() -> AbstractContextManager[None]:
    """Start Ray's processes outside our process group, so that a signal to the group leaves them to the driver."""
    from ray._private import services

    return replaced(services, "ConsolePopen", partial(subprocess.Popen, start_new_session=True))


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a while. Those that Ray sets meanwhile are undone too."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)

"""MLflow's own UI on a study, on loopback."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from cdcls.errors import InputError
from search.record import Record, driver_lock, read_head
from search.tracking.content import STUDY_TAG
from search.tracking.mirror import Mirror, WriteBest, experiment_name
from search.tracking.store import Store

log = logging.getLogger(__name__)

DEFAULT_PORT = 5000


@contextmanager
def caught_up(folder: Path, write_best: WriteBest) -> Iterator[Mirror]:
    """Bring MLflow up to date with a study that has no driver."""
    read_head(folder)
    with driver_lock(folder):
        record, store = Record.open(folder, driving=True), Store(folder)
        try:
            mirror = Mirror(store, record)
            for trial in record.trials:
                mirror.write_trial(trial)
            mirror.write_artifacts(record, write_best)
            yield mirror
        except InputError:
            raise
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            raise OSError(store.redacted(f"MLflow at {store.uri} cannot be written to: {error}")) from None


def runs_page(folder: Path) -> str:
    """The part of the address that opens the study's trials, best first, with its axes as columns."""
    head, store = read_head(folder), Store(folder)
    for _ in range(120):  # a driver that has just started is still creating it
        ready = store.external or (store.home / "location").exists()
        with suppress(Exception):
            if ready and (experiment := store.client().get_experiment_by_name(experiment_name(head))):
                break
        time.sleep(0.5)
    else:
        raise OSError(store.redacted(f"MLflow at {store.uri} does not have this study yet. Try again later."))
    varied = dict.fromkeys(
        [*head.study.space, *head.study.tune, *(key for name in head.study.arms for key in head.study.arm_values(name))]
    )
    columns = ["metrics.`score`", "metrics.`test_score`", *(f"params.`{name}`" for name in varied)]
    view = {
        "searchFilter": f"tags.`{STUDY_TAG}` = '{head.id}'" if store.external else "",
        "orderByKey": "metrics.`score`",
        "orderByAsc": False,
        "selectedColumns": [*columns, "tags.`state`", "tags.`best`"],
    }
    # Columns cannot be chosen in the address, but a shared view can be, and that is a tag of the experiment.
    key = f"cdcls-{head.id[:8]}"
    store.client().set_experiment_tag(experiment.experiment_id, f"mlflow.sharedViewState.{key}", json.dumps(view))
    return f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={key}"


def free_port(wanted: int | None) -> int:
    """The wanted port, or the next free one."""
    first = wanted or DEFAULT_PORT
    for port in range(first, min(first + 100, 65536)):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            if port != first:
                log.warning("Port %d is busy, so the UI uses %d.", first, port)
            return port
    raise InputError(f"Port {first} and those after it are busy. Choose another with --port.")


@contextmanager
def serving(store: Store, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """MLflow's server, with one worker and no job runner: it then needs a seventh of the memory."""
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_BACKEND_STORE_URI": store.uri,
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    command += ["--no-serve-artifacts", "--default-artifact-root", str(store.artifact_location)]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            while not _answers(port):
                if server.poll() is not None:
                    output.seek(0)
                    raise OSError(
                        store.redacted(
                            f"MLflow's server did not start:\n{output.read().decode(errors='replace')[-2000:]}"
                        )
                    )
                time.sleep(0.2)
            yield server
        finally:
            with suppress(psutil.Error):
                family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
                for process in family:
                    with suppress(psutil.Error):
                        process.kill()  # it only reads, and would wait for the browser's open connections


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

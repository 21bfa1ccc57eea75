"""Exports as artifacts of runs, and in the model registry.

A registered version only points at a run's artifacts. So the `export` of a run that has one is never written again.
"""

import json
import logging
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cdcls.errors import InputError
from cdcls.storage import digest
from search.record import Record, Trial
from search.tracking.content import TRIAL_TAG
from search.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run

log = logging.getLogger(__name__)

_UPLOADED, _EXPORTED_TRIAL = "cdcls.uploaded", "export.trial"

WriteBest = Callable[[Record, Trial, Path], None]  # fills a folder with the files of the best trial


def upload_best(store: Store, record: Record, best: Trial, runs: tuple[str, str], write_best: WriteBest) -> None:
    """Give the best trial's files to the study's run and to the trial's own, unless they have them."""
    client, revision = store.client(), digest([best.number, sorted(best.results), len(record.manifest.verdicts)])
    parent, own = map(client.get_run, runs)
    behind = [
        (run, file)
        for run, file in ((own, "model.zip"), (parent, "best.yaml"))
        if run.info.lifecycle_stage == "active" and run.data.tags.get(_UPLOADED) != revision
    ]
    if not behind:
        return
    with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=store.home.parent) as scratch:
        write_best(record, best, Path(scratch))
        for run, file in behind:
            client.log_artifact(run.info.run_id, str(Path(scratch, file)))
            if not _may_be_registered(store, run):
                _upload_export(store, run, Path(scratch, "export"), best.number)
            elif run is parent and run.data.tags.get(_EXPORTED_TRIAL) != str(best.number):
                log.warning(
                    "runs:/%s/export stays as it is, for the model versions that point at it. "
                    "For the best trial as it is now, register the starred run: runs:/%s/export.",
                    parent.info.run_id,
                    own.info.run_id,
                )
            client.set_tag(run.info.run_id, _UPLOADED, revision)


def check_model_name(name: str) -> None:
    """Raise unless MLflow's registry takes the name, and `models:/NAME/1` can hold it."""
    if name != name.strip() or name in ("", ".", "..") or len(name) > 256 or re.search(r"[/:?%\x00-\x1f]", name):
        raise InputError(f"--register {name!r} is no name for a model. Give up to 256 characters without / : ? or %.")


def register(store: Store, name: str, export: Path, number: int, run_id: str) -> str:
    """Add a trial's export to the model registry, and return its version."""
    from mlflow.exceptions import MlflowException

    client = store.client()
    run = client.get_run(run_id)
    if run.info.lifecycle_stage != "active":
        raise InputError(f"Trial {number}'s run was deleted in MLflow. Restore it there to register its model.")
    try:
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        path = f"export-{uuid.uuid4().hex[:8]}"
        source = f"{run.info.artifact_uri}/{path}"
        if store.registry != store.uri and not store.external:  # its versions must not point into `mlflow/`
            source = shutil.copytree(export, store.kept_models / path).as_uri()
        elif _may_be_registered(store, run):
            client.log_artifacts(run_id, str(export), path)
        else:
            _upload_export(store, run, export, number)
            source = f"{run.info.artifact_uri}/export"
        version = client.create_model_version(name, source, run_id).version
    except MlflowException as error:
        raise InputError(
            f"The model was exported, but cannot be registered as {name!r} ({store.redacted(error)}). Check your "
            "access to MLflow's registry."
        ) from None
    store.keep_models()
    return version


def _upload_export(store: Store, run: "Run", export: Path, number: int) -> None:
    client, run_id = store.client(), run.info.run_id
    client.log_artifacts(run_id, str(export), "export")
    client.set_tag(run_id, _EXPORTED_TRIAL, str(number))
    # Only a trial's run gets the button "Register model", as its weights never change.
    if TRIAL_TAG in run.data.tags and not store.temporary:
        created = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
        model = {
            "run_id": run_id,
            "artifact_path": "export",
            "utc_time_created": created,
            "flavors": {"python_function": {}},
        }
        client.set_tag(run_id, "mlflow.log-model.history", json.dumps([model]))


def _may_be_registered(store: Store, run: "Run") -> bool:
    """Whether a model version points at the run's export. If a registry does not tell, one may."""
    from mlflow.exceptions import MlflowException

    run_id = run.info.run_id
    if "export" not in [artifact.path for artifact in store.client().list_artifacts(run_id)]:
        return False
    # A server's UI registers in its own registry, whatever MLFLOW_REGISTRY_URI says here.
    clients = [store.client(registry) for registry in {store.uri, store.registry}]
    queries = [f"run_id = '{run_id}'", f"source_path LIKE '%{run_id}%'"]
    try:
        return any(client.search_model_versions(query, max_results=1) for client in clients for query in queries)
    except MlflowException:
        return True

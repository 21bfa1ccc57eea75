"""Exports as artifacts of runs, and in the model registry.

A registered version only points at a run's artifacts. So the `export` of a run that has one is never written again.
The study keeps a copy of its own registry in `registry/`, so that `mlflow/` can be deleted and rebuilt.
"""

import json
import re
import shutil
import sqlite3
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from cdcls.bucket import bucket_of
from cdcls.errors import InputError
from cdcls.storage import atomic_write, digest, remove, write_text
from search.record import Record, Trial
from search.record.copies import in_step_with_bucket

if TYPE_CHECKING:
    from search.tracking.store import Store

WriteBest = Callable[[Record, Trial, Path], None]  # fills a folder with the files of the best trial
Rows = dict[str, list[dict[str, Any]]]  # by table

_UPLOADED = "cdcls.uploaded"
_TABLES = (
    "registered_models",
    "registered_model_tags",
    "registered_model_aliases",
    "model_versions",
    "model_version_tags",
)


def upload_best(store: "Store", record: Record, best: Trial, runs: tuple[str, str], write_best: WriteBest) -> None:
    """Give the best trial's files to the study's run and to the trial's own, unless they have them."""
    client, revision = store.client(), digest([best.number, sorted(best.results), len(record.manifest.verdicts)])
    parent, own = runs
    behind = {
        run.info.run_id: file
        for run, file in ((client.get_run(own), "model.zip"), (client.get_run(parent), "best.yaml"))
        if run.info.lifecycle_stage == "active" and run.data.tags.get(_UPLOADED) != revision
    }
    if not behind:
        return
    with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=store.folder) as scratch:
        write_best(record, best, Path(scratch))
        for run_id, file in behind.items():
            client.log_artifact(run_id, f"{scratch}/{file}")
            if not _may_be_registered(store, run_id):
                client.log_artifacts(run_id, f"{scratch}/export", "export")
                client.set_tag(run_id, "export.trial", str(best.number))
            # Only a trial's run gets the button "Register model", as its weights never change.
            if run_id == own and not store.temporary:
                model: dict[str, Any] = {"run_id": own, "artifact_path": "export", "flavors": {"python_function": {}}}
                model["utc_time_created"] = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
                client.set_tag(own, "mlflow.log-model.history", json.dumps([model]))
            client.set_tag(run_id, _UPLOADED, revision)


def _may_be_registered(store: "Store", run_id: str) -> bool:
    """Whether a model version points at the run's export. If a registry does not tell, one may."""
    from mlflow.exceptions import MlflowException

    if "export" not in [artifact.path for artifact in store.client().list_artifacts(run_id)]:
        return False
    # A server's UI registers in its own registry, whatever MLFLOW_REGISTRY_URI says here.
    clients = [store.client(registry) for registry in {store.uri, store.registry}]
    queries = [f"run_id = '{run_id}'", f"source_path LIKE '%{run_id}%'"]
    try:
        return any(client.search_model_versions(query, max_results=1) for client in clients for query in queries)
    except MlflowException:
        return True


def check_model_name(name: str) -> None:
    """Raise unless MLflow's registry takes the name, and `models:/NAME/1` can hold it."""
    if name != name.strip() or name in ("", ".", "..") or len(name) > 256 or re.search(r"[/:?%\x00-\x1f]", name):
        raise InputError(f"--register {name!r} is no name for a model. Give up to 256 characters without / : ? or %.")


def register(store: "Store", name: str, export: Path, run_id: str) -> str:
    """Add an export to the model registry, in a folder of its own among a run's artifacts. Returns its version."""
    from mlflow.exceptions import MlflowException

    client, path = store.client(), f"export-{uuid.uuid4().hex[:8]}"
    try:
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        if store.registry != store.uri and not store.external:  # its versions must not point into `mlflow/`
            source = shutil.copytree(export, store.folder / "registry" / path).as_uri()
        else:
            client.log_artifacts(run_id, str(export), path)
            source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
        version = client.create_model_version(name, source, run_id).version
    except MlflowException as error:
        raise InputError(
            f"The model was exported, but cannot be registered as {name!r} ({store.redacted(error)}). Check your "
            "access to MLflow's registry."
        ) from None
    store.keep_models()
    return version


def sync_registry(database: Path, folder: Path) -> None:
    """Give the folder's models to a database that is new, or behind another machine's. Then copy the database's.

    The copy has the registry's rows as JSON, with their numbers, aliases and descriptions, and each version's files.
    """
    index, artifacts = folder / "models.json", database.with_name("artifacts")
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN IMMEDIATE")  # the UI and a driver may both be here
        with in_step_with_bucket(folder):
            before, (seen,) = _read(index), connection.execute("PRAGMA user_version").fetchone()
            if not seen or (bucket_of(folder) and seen != _revision(before)):
                _restore(connection, before, folder, artifacts / "registry")
            rows = {table: [dict(row) for row in connection.execute(f"SELECT * FROM {table}")] for table in _TABLES}
            if _revision(rows) != _revision(before):
                for name, version in _versions(rows).items():
                    if not (folder / name).exists() and (files := _files_of(version, artifacts)):
                        with atomic_write(folder / name) as draft:
                            shutil.copytree(files, draft)
                write_text(index, json.dumps(rows, indent=1))
                for name in _versions(before).keys() - _versions(rows).keys():
                    remove(folder / name)
        connection.execute(f"PRAGMA user_version = {_revision(rows)}")


def _revision(rows: Rows) -> int:
    """A number above 0 for the rows, whatever machine's paths they have. So who only reads has nothing to write."""
    anywhere = {"source": None, "storage_location": None, "run_id": None}
    return 1 + int(digest([row | anywhere for table in _TABLES for row in rows[table]])[:7], 16)


def _read(index: Path) -> Rows:
    if not index.exists():
        return {table: [] for table in _TABLES}
    try:
        stored = json.loads(index.read_bytes())
        rows = {table: [dict(row) for row in stored[table]] for table in _TABLES}
        _versions(rows)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{index} is damaged. Restore it from a copy, or move {index.parent} elsewhere.") from None
    return rows


def _versions(rows: Rows) -> dict[str, dict[str, Any]]:
    """The versions that have not been deleted, by their folder's name. That stays when a model is renamed."""
    return {
        f"{row['creation_time']:d}-v{row['version']:d}": row
        for row in rows["model_versions"]
        if row["current_stage"] != "Deleted_Internal"
    }


def _files_of(version: dict[str, Any], artifacts: Path) -> Path | None:
    """A version's files, if they are among the study's artifacts."""
    source = version["storage_location"] or version["source"] or ""
    source = re.sub(r"^runs:/(\w+)", lambda run: f"{artifacts.as_uri()}/{run[1]}/artifacts", source)
    files = Path(unquote(source.removeprefix("file://"))).resolve()
    return files if files.is_relative_to(artifacts.resolve()) and files.is_dir() else None


def _restore(connection: sqlite3.Connection, rows: Rows, folder: Path, artifacts: Path) -> None:
    for name, version in _versions(rows).items():
        if (folder / name).is_dir():
            shutil.copytree(folder / name, artifacts / name, dirs_exist_ok=True)
            source = (artifacts / name).as_uri()
            version |= {"source": source, "storage_location": source, "run_id": None}  # the runs are new ones
    for table in _TABLES:
        if bucket_of(folder):  # there, the database may be an old one
            connection.execute(f"DELETE FROM {table}")
        known = [column["name"] for column in connection.execute(f"PRAGMA table_info({table})")]
        for row in rows[table]:
            columns = [name for name in known if name in row]
            values = ", ".join(f":{name}" for name in columns)
            connection.execute(f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES ({values})", row)

"""A copy of the study's own model registry, in `registry/`. With it, `mlflow/` holds nothing that cannot be rebuilt.

The copy has the registry's rows as JSON, with their numbers, aliases and descriptions, and each version's files.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cdcls.errors import InputError
from cdcls.storage import atomic_write, remove, write_text

Rows = dict[str, list[dict[str, Any]]]  # by table

_TABLES = (
    "registered_models",
    "registered_model_tags",
    "registered_model_aliases",
    "model_versions",
    "model_version_tags",
)


def sync_registry(database: Path, folder: Path) -> None:
    """Give a new database the models in the folder. Then make the folder a copy of the database's."""
    index, artifacts = folder / "models.json", database.with_name("artifacts")
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN IMMEDIATE")  # the UI and a driver may both be here
        before = _read(index)
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            _restore(connection, before, folder, artifacts / "registry")
            connection.execute("PRAGMA user_version = 1")
        rows = {table: [dict(row) for row in connection.execute(f"SELECT * FROM {table}")] for table in _TABLES}
        if rows == _read(index):
            return
        for name, version in _versions(rows).items():
            if not (folder / name).exists() and (files := _files_of(version, artifacts)):
                with atomic_write(folder / name) as draft:
                    shutil.copytree(files, draft)
        write_text(index, json.dumps(rows, indent=1))
        for name in _versions(before).keys() - _versions(rows).keys():
            remove(folder / name)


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
        known = [column["name"] for column in connection.execute(f"PRAGMA table_info({table})")]
        for row in rows[table]:
            columns = [name for name in known if name in row]
            values = ", ".join(f":{name}" for name in columns)
            connection.execute(f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES ({values})", row)

"""Where MLflow's data lives: in the study's folder, or at MLFLOW_TRACKING_URI."""

import errno
import fcntl
import logging
import os
import re
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing, suppress
from importlib.metadata import entry_points
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from cdcls.errors import InputError
from search.tracking.models import sync_registry

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SERVERS = {TRACKING: ("databricks",), REGISTRY: ("databricks", "databricks-uc", "uc")}
_PLUGIN_GROUPS = {TRACKING: "mlflow.tracking_store", REGISTRY: "mlflow.model_registry_store"}
_REMEDY = "Give a server (http://HOST:5000) or a database (sqlite:////PATH/mlflow.db, postgresql://…), or unset it."

_QUIET_MLFLOW = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_CLIENT_DEFAULTS = {
    # A retry of a request that timed out could create a run twice. We retry ourselves, and look first.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_LOCATIONS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # not locked, nor on a failing disk


def scheme_of(address: str) -> str:
    """The address's scheme, without a database's driver. A plain path has the scheme `file`."""
    if address in _SERVERS[REGISTRY]:
        return address
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", address)
    return match[1].lower() if match else "file"


def is_database(address: str) -> bool:
    return scheme_of(address) in _DATABASES


def check_tracking() -> None:
    """Raise if MLflow's environment variables cannot work. Nothing is contacted."""
    for variable in (TRACKING, REGISTRY):
        _address_in(variable)


def _address_in(variable: str) -> str | None:
    address = os.environ.get(variable) or None
    if address and (problem := _problem(address, variable)):
        raise InputError(f"{variable} is {_redacted(address, address)}, {problem}")
    return address


def _problem(address: str, variable: str) -> str | None:
    scheme = scheme_of(address)
    if scheme in _SERVERS[variable] or scheme in entry_points(group=_PLUGIN_GROUPS[variable]).names:
        return None
    if scheme in _DATABASES:
        return _database_problem(address)
    if scheme in ("http", "https"):
        with suppress(ValueError):
            if urlsplit(address).hostname and urlsplit(address).port != 0:
                return None
        return f"whose host or port cannot be read. {_REMEDY}"
    if scheme == "file":
        return f"which MLflow takes for a folder, and it no longer keeps runs in folders. {_REMEDY}"
    return f"which is no kind of address that MLflow knows. A managed service needs its plugin for MLflow. {_REMEDY}"


def _database_problem(address: str) -> str | None:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(address)
        url.get_dialect().import_dbapi()
    except (ArgumentError, ValueError):
        return "which is not a database's address. Write it as DATABASE[+DRIVER]://USER:PASSWORD@HOST:PORT/NAME."
    except ModuleNotFoundError as error:
        return f"but that database's driver, {error.name}, is not installed. Install it with pip."
    if (file := _sqlite_file(address)) is None:
        return None
    if url.database in (None, "", ":memory:") or file.is_dir():
        return f"which names no file. {_REMEDY}"
    folder = next(parent for parent in file.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"but nothing can be written in {folder}. Choose another path."
    if not _has_locks(folder):
        return "on a file system without the locks that SQLite needs. Give a server, or a file on a local disk."
    return None


def _sqlite_file(address: str) -> Path | None:
    path = unquote(address.partition(":///")[2].partition("?")[0])
    return Path(path).absolute() if scheme_of(address) == "sqlite" else None


def _redacted(text: str, address: str) -> str:
    """The text without the address's password."""
    if secret := re.match(r"(?:[\w+]+://)?([^/]*?:)?(.+)@", address):
        return text.replace(secret[2], "***").replace(unquote(secret[2]), "***")
    return text


def _has_locks(folder: Path) -> bool:
    """Whether the folder's file system has the locks that SQLite takes. Some Lustre and NFS mounts do not."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return False
    return True


class Store:
    def __init__(self, folder: Path, *, temporary: bool = False) -> None:
        """A `temporary` one ignores MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI."""
        os.environ.update(_CLIENT_DEFAULTS | dict(os.environ) | _QUIET_MLFLOW)
        import mlflow  # noqa: F401  here, so that no thread has to import it beside another's imports

        for noisy in ("mlflow", "alembic", "urllib3"):  # their messages quote the address, password and all
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        self.folder, self.temporary = folder.resolve(), temporary
        self.database = self.folder / "mlflow/mlflow.db"
        self.artifacts = (self.folder / "mlflow/artifacts").as_uri()  # of the study's own database
        self.external = None if temporary else _address_in(TRACKING)
        self.uri = self.external or _address(self.database)
        self.registry = (None if temporary else _address_in(REGISTRY)) or self.uri
        self.is_server = not is_database(self.uri)  # someone else serves the UI: `mlflow server`, or a managed service

    @property
    def artifact_location(self) -> str | None:
        """Where a new experiment keeps its artifacts. A server decides that itself.

        All runs of an experiment share the place, so for a database that studies share it is in no study's folder.
        """
        if not self.external:
            return self.artifacts
        neighbour = _sqlite_file(self.uri) or self.folder
        return None if self.is_server else neighbour.resolve().with_name("mlflow-artifacts").as_uri()

    @property
    def lacks_locks(self) -> bool:
        """Whether the study's own database is needed, and cannot work where the study is."""
        return not self.external and not _has_locks(self.folder)

    def client(self, registry: str | None = None) -> "MlflowClient":
        from mlflow import MlflowClient

        return MlflowClient(self.uri, registry or self.registry)

    def prepare(self) -> None:
        """Create the database, replace a damaged one, or follow its folder's move. For the study's one writer."""
        if self.external:
            return
        if self.lacks_locks:
            raise InputError(
                f"{self.folder} is on a file system without locks, which MLflow's SQLite database needs. "
                f"Set {TRACKING} to a server, or to sqlite:////PATH/mlflow.db on a local disk. "
                "`cdcls ui` shows the study without either."
            )
        if self.database.exists() and self._is_damaged():
            aside = f"{self.database}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
            for suffix in ("-journal", "-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    os.rename(f"{self.database}{suffix}", aside + suffix)
            log.warning("MLflow's database is damaged, and is rebuilt from the study. The old one is now %s.", aside)
        if self.database.exists():
            self._follow_move()
        else:
            self._create()
        self.keep_models()

    def keep_models(self) -> None:
        """Bring the copy of the study's own registry up to date."""
        if not self.external:
            sync_registry(self.database, self.folder / "registry")

    def _create(self) -> None:
        from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # Not with `atomic_write`: a short study ends meanwhile, and its driver clears such drafts away.
        self.database.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in self.database.parent.glob("mlflow.db.new-*"):
            abandoned.unlink()
        draft = self.database.with_name(f"mlflow.db.new-{uuid.uuid4().hex[:8]}")
        SqlAlchemyStore(_address(draft), self.artifacts).engine.dispose()
        draft.replace(self.database)
        # MLflow keeps its connections for good, and those of this process may be to a file that is gone.
        SqlAlchemyStore._get_or_create_engine(self.uri).dispose()
        Registry._get_or_create_engine(self.uri).dispose()

    def _is_damaged(self) -> bool:
        try:
            with closing(sqlite3.connect(self.database)) as database:
                is_sound = database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
                # MLflow adds its default experiment once all tables are there.
                return not (is_sound and database.execute("SELECT 1 FROM experiments").fetchone())
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in _DAMAGED:
                raise
            return True

    def _follow_move(self) -> None:
        """Rewrite the artifacts' paths after the folder has moved. MLflow stores absolute ones."""
        ours = "SELECT artifact_location FROM experiments WHERE artifact_location LIKE '%/mlflow/artifacts'"
        with closing(sqlite3.connect(self.database)) as database, database:
            earlier = {location for (location,) in database.execute(ours)} - {self.artifacts}
            for before, (table, column) in product(earlier, _LOCATIONS):
                for old, new in ((before, self.artifacts), (unquote(before), unquote(self.artifacts))):
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old "
                        f"AND substr({column}, 1, length(:new) + 1) != :new || '/'",
                        {"old": old, "new": new},
                    )

    def redacted(self, text: object) -> str:
        """The text without the passwords of the tracking and registry addresses."""
        return _redacted(_redacted(str(text), self.uri), self.registry)

    def describe(self, error: Exception) -> str:
        """The first line of one of the client's errors, fit to be shown."""
        return self.redacted(error).partition("\n")[0][:300]


def _address(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"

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
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from cdcls.errors import InputError
from search.tracking.registry import sync_registry

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)


# What MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI name, and whether that can work. Nothing is contacted.

TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SERVERS = {TRACKING: ("databricks",), REGISTRY: ("databricks", "databricks-uc", "uc")}
_PLUGIN_GROUPS = {TRACKING: "mlflow.tracking_store", REGISTRY: "mlflow.model_registry_store"}
_PLUGIN_PACKAGES = {"azureml": "azureml-mlflow", "arn": "sagemaker-mlflow"}
_DRIVER_PACKAGES = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}
_REMEDY = "Give a server (http://HOST:5000) or a database (sqlite:////PATH/mlflow.db), or unset it."


def scheme_of(address: str) -> str:
    """The address's scheme, without a database's driver. A plain path has the scheme `file`."""
    if address in _SERVERS[REGISTRY]:
        return address
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", address)
    return match[1].lower() if match else "file"


def is_database(address: str) -> bool:
    return scheme_of(address) in _DATABASES


def sqlite_file(address: str) -> Path | None:
    """The file that an SQLite address names. Any other address has none."""
    if scheme_of(address) != "sqlite":
        return None
    return Path(unquote(address.partition(":///")[2].partition("?")[0])).absolute()


def redacted(text: object, address: str) -> str:
    """The text without the address's password."""
    shown = str(text)
    if secret := re.match(r"(?:[\w+]+://)?([^/]*?:)?(.+)@", address):
        for form in (secret[2], unquote(secret[2])):
            shown = shown.replace(form, "***")
    return shown


def address_in(variable: str) -> str | None:
    """The address in an environment variable. Raises for one that cannot work."""
    address = os.environ.get(variable) or None
    if address and (problem := _problem(address, variable)):
        raise InputError(f"{variable} is {redacted(address, address)}, {problem}")
    return address


def has_locks(folder: Path) -> bool:
    """Whether the folder's file system has the locks that SQLite takes. Some Lustre and NFS mounts do not."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return False
    return True


def _problem(address: str, variable: str) -> str | None:
    scheme = scheme_of(address)
    if scheme in _SERVERS[variable] or scheme in entry_points(group=_PLUGIN_GROUPS[variable]).names:
        return None
    if scheme in _DATABASES:
        return _database_problem(address)
    if scheme in ("http", "https"):
        return None if _names_a_host(address) else f"whose host or port cannot be read. {_REMEDY}"
    if scheme == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
            return None
        return f"which MLflow takes for a folder, and it no longer keeps runs in folders. {_REMEDY}"
    if scheme in _PLUGIN_PACKAGES:
        return f"which needs that service's plugin for MLflow. Run: pip install {_PLUGIN_PACKAGES[scheme]}"
    if scheme == "postgres":
        return "but MLflow knows that database as postgresql://. Start the address with that."
    return f"which is no kind of address that MLflow knows. {_REMEDY}"


def _names_a_host(address: str) -> bool:
    try:
        parts = urlsplit(address)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _database_problem(address: str) -> str | None:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(address)
        url.get_dialect().import_dbapi()
    except (ArgumentError, ValueError):
        return "which is not a database's address. Write it as DATABASE[+DRIVER]://USER:PASSWORD@HOST:PORT/NAME."
    except ModuleNotFoundError as error:
        package = _DRIVER_PACKAGES.get(str(error.name), error.name)
        return f"but the driver for that database is not installed. Run: pip install {package}"
    if (file := sqlite_file(address)) is None:
        return None
    if url.database in (None, "", ":memory:") or file.is_dir():
        return f"which names no file. {_REMEDY}"
    folder = next(parent for parent in file.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"but nothing can be written in {folder}. Choose another path."
    if not has_locks(folder):
        return "on a file system without the locks that SQLite needs. Give a server, or a file on a local disk."
    return None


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


class Store:
    def __init__(self, folder: Path, *, temporary: bool = False) -> None:
        """A `temporary` one ignores MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI."""
        os.environ.update(_CLIENT_DEFAULTS | dict(os.environ) | _QUIET_MLFLOW)
        import mlflow  # noqa: F401  here, so that no thread has to import it beside another's imports

        for noisy in ("mlflow", "alembic", "urllib3"):  # their messages quote the address, password and all
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        self.home = folder.resolve() / "mlflow"
        self.database = self.home / "mlflow.db"
        self.kept_models = folder.resolve() / "registry"
        self.temporary = temporary
        self.external = None if temporary else address_in(TRACKING)
        self.uri = self.external or _address(self.database)
        self.registry = (None if temporary else address_in(REGISTRY)) or self.uri

    @property
    def is_server(self) -> bool:
        """Whether someone else serves the UI: `mlflow server`, or a managed service."""
        return not is_database(self.uri) and scheme_of(self.uri) != "file"

    @property
    def artifact_location(self) -> str | None:
        """Where a new experiment keeps its artifacts. A server decides that itself.

        All runs of an experiment share the place, so for a database that studies share it is in no study's folder.
        """
        if not self.external:
            return (self.home / "artifacts").as_uri()
        if not is_database(self.uri):
            return None
        neighbour = sqlite_file(self.uri) or self.home.parent
        return neighbour.resolve().with_name("mlflow-artifacts").as_uri()

    @property
    def lacks_locks(self) -> bool:
        """Whether the study's own database is needed, and cannot work where the study is."""
        return not self.external and not has_locks(self.home.parent)

    def client(self, registry: str | None = None) -> "MlflowClient":
        from mlflow import MlflowClient

        return MlflowClient(self.uri, registry or self.registry)

    def prepare(self) -> None:
        """Create the database, replace a damaged one, or follow its folder's move. For the study's one writer."""
        if self.external:
            return
        if self.lacks_locks:
            raise InputError(
                f"{self.home.parent} is on a file system without locks, which MLflow's SQLite database needs. "
                f"Set {TRACKING} to a server, or to sqlite:////PATH/mlflow.db on a local disk. "
                "`cdcls ui` shows the study without either."
            )
        if self.database.exists() and (damage := self._damage()):
            aside = self.home / f"mlflow.db.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
            for suffix in ("-journal", "-wal", "-shm", ""):
                if (path := Path(f"{self.database}{suffix}")).exists():
                    path.rename(f"{aside}{suffix}")
            log.warning(
                "%s is damaged (%s), and was renamed to %s. MLflow's runs and registered models are rebuilt from the "
                "study's folder.",
                self.database,
                damage,
                aside.name,
            )
        if self.database.exists():
            self._follow_move()
        else:
            self._create()
        self.keep_models()

    def keep_models(self) -> None:
        """Bring the copy of the study's own registry up to date."""
        if not self.external:
            sync_registry(self.database, self.kept_models)

    def _create(self) -> None:
        from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # Not with `atomic_write`: a short study ends meanwhile, and its driver clears such drafts away.
        self.home.mkdir(parents=True, exist_ok=True)
        for abandoned in self.home.glob("mlflow.db.new-*"):
            abandoned.unlink()
        draft = self.home / f"mlflow.db.new-{uuid.uuid4().hex[:8]}"
        SqlAlchemyStore(_address(draft), str(self.artifact_location)).engine.dispose()
        draft.replace(self.database)
        # MLflow keeps its connections for good, and those of this process may be to a file that is gone.
        SqlAlchemyStore._get_or_create_engine(self.uri).dispose()
        Registry._get_or_create_engine(self.uri).dispose()

    def _damage(self) -> str | None:
        try:
            with closing(sqlite3.connect(self.database)) as database:
                if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    return "it fails SQLite's check"
                # MLflow adds its default experiment once all tables are there.
                return None if database.execute("SELECT 1 FROM experiments").fetchone() else "it is incomplete"
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in _DAMAGED:
                raise
            return str(error)

    def _follow_move(self) -> None:
        """Rewrite the artifacts' paths after the folder has moved. MLflow stores absolute ones."""
        here = str(self.artifact_location)
        with closing(sqlite3.connect(self.database)) as database, database:
            ours = (
                "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE '%/mlflow/artifacts'"
            )
            for (before,) in database.execute(f"{ours} AND artifact_location != ?", [here]).fetchall():
                for table, column in _LOCATIONS:
                    for old, new in ((before, here), (unquote(before), unquote(here))):
                        database.execute(
                            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                            f"WHERE substr({column}, 1, length(:old)) = :old "
                            f"AND substr({column}, 1, length(:new) + 1) != :new || '/'",
                            {"old": old, "new": new},
                        )

    def redacted(self, text: object) -> str:
        """The text without the passwords of the tracking and registry addresses."""
        return redacted(redacted(text, self.uri), self.registry)

    def describe(self, error: Exception) -> str:
        """The first line of one of the client's errors, fit to be shown."""
        return self.redacted(error).partition("\n")[0][:300]


def _address(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"

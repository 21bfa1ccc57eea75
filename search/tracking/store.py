"""Where MLflow's data lives: in the study's folder, or at MLFLOW_TRACKING_URI."""

import logging
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from cdcls.errors import InputError
from cdcls.storage import atomic_write
from search.tracking.addresses import (
    REGISTRY,
    TRACKING,
    address_in,
    has_locks,
    is_database,
    redacted,
    scheme_of,
    sqlite_file,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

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
    def __init__(self, folder: Path, *, local: bool = False) -> None:
        """A `local` one ignores MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI."""
        os.environ.update(_CLIENT_DEFAULTS | dict(os.environ) | _QUIET_MLFLOW)
        import mlflow  # noqa: F401  here, so that no thread has to import it beside another's imports

        for noisy in ("mlflow", "alembic", "urllib3"):  # their messages quote the address, password and all
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        self.home = folder.resolve() / "mlflow"
        self.database = self.home / "mlflow.db"
        self.external = None if local else address_in(TRACKING)
        self.uri = self.external or _address(self.database)
        self.registry = (None if local else address_in(REGISTRY)) or self.uri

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
                "%s is damaged (%s), and was renamed to %s. MLflow's runs are rebuilt from the study's folder. If "
                "you had registered models, register them again.",
                self.database,
                damage,
                aside.name,
            )
        if self.database.exists():
            self._follow_move()
        else:
            self._create()

    def _create(self) -> None:
        from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        with atomic_write(self.database) as draft:
            SqlAlchemyStore(_address(draft), str(self.artifact_location)).engine.dispose()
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

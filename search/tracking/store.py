"""Where MLflow's data lives: in the study's folder, or at MLFLOW_TRACKING_URI."""

import logging
import os
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from cdcls.storage import atomic_write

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
        """A `local` one ignores MLFLOW_TRACKING_URI."""
        os.environ.update(_CLIENT_DEFAULTS | dict(os.environ) | _QUIET_MLFLOW)
        import mlflow  # noqa: F401  here, so that no thread has to import it beside another's imports

        for noisy in ("mlflow", "alembic", "urllib3"):  # their messages quote the address, password and all
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        self.home = folder.resolve() / "mlflow"
        self.database = self.home / "mlflow.db"
        self.external = None if local else os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = self.external or _address(self.database)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    @property
    def artifact_location(self) -> str | None:
        return None if self.is_server else (self.home / "artifacts").as_uri()

    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        return MlflowClient(self.uri, self.uri)

    def prepare(self) -> None:
        """Create the database, replace a damaged one, or follow its folder's move. For the study's one writer."""
        if self.external:
            return
        if self.database.exists() and (damage := self._damage()):
            aside = self.home / f"mlflow.db.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
            for suffix in ("-journal", "-wal", "-shm", ""):
                if (path := Path(f"{self.database}{suffix}")).exists():
                    path.rename(f"{aside}{suffix}")
            log.warning(
                "%s is damaged (%s), and is now %s. The runs are rebuilt from the record; register any models again.",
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
        """The text without the password of the tracking address."""
        shown = str(text)
        if secret := re.match(r"[\w+]+://([^/]*?:)?(.+)@", self.uri):
            for form in (secret[2], unquote(secret[2])):
                shown = shown.replace(form, "***")
        return shown


def _address(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"

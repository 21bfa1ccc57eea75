"""Where MLflow's data lives: in the study's folder, or at MLFLOW_TRACKING_URI."""

import logging
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from cdcls.storage import remove, write_text

if TYPE_CHECKING:
    from mlflow import MlflowClient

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


class Store:
    def __init__(self, folder: Path) -> None:
        os.environ.update(_CLIENT_DEFAULTS | dict(os.environ) | _QUIET_MLFLOW)
        import mlflow  # noqa: F401  here, so that no thread has to import it beside another's imports

        for noisy in ("mlflow", "alembic", "urllib3"):  # their messages quote the address, password and all
            logging.getLogger(noisy).setLevel(logging.CRITICAL)
        self.home = folder.resolve() / "mlflow"
        self.external = os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = self.external or f"sqlite:///{quote(str(self.home / 'mlflow.db'))}"

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http", "databricks"))

    @property
    def artifact_location(self) -> str | None:
        return None if self.is_server else (self.home / "artifacts").as_uri()

    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        if self.external:
            return MlflowClient(self.uri, self.uri)
        marker, here = self.home / "location", str(self.artifact_location)
        if not marker.exists():  # a kill cut the creation of its tables short
            remove(self.home)
            self.home.mkdir()
        elif (before := marker.read_text()) != here:
            self._follow_move(before, here)
        client = MlflowClient(self.uri, self.uri)
        write_text(marker, here)
        return client

    def _follow_move(self, before: str, here: str) -> None:
        """MLflow stores where artifacts are as absolute paths, and has no call to change them."""
        with closing(sqlite3.connect(self.home / "mlflow.db")) as database, database:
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

import shutil
import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[loopback_only])


@pytest.fixture(scope="session", autouse=True)
def migrate_sqlite_once():
    """MLflow takes seconds to create a database's tables. Later databases get a copy of the first one's."""
    from mlflow.store.db import utils

    def copy_or_migrate(engine, migrate=utils._initialize_tables):
        if engine.dialect.name != "sqlite":
            return migrate(engine)
        with closing(sqlite3.connect(engine.url.database)) as database:
            if first.execute("SELECT 1 FROM sqlite_master").fetchone():
                return first.backup(database)
            migrate(engine)
            return database.backup(first)

    first = sqlite3.connect(":memory:", check_same_thread=False)
    with closing(first), patch.object(utils, "_initialize_tables", copy_or_migrate):
        yield


@pytest.fixture
def without_pdfs(monkeypatch):
    """Drawing them is most of a report's cost."""
    monkeypatch.setattr("search.report.page.as_pdf", lambda chart: b"")

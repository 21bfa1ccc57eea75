"""MLflow's own server, in this process and on loopback, with a front page that opens on our table of runs."""

import logging
import os
import socket
import warnings
from contextlib import suppress
from pathlib import Path

import jinja2

from cdcls.errors import InputError
from search.tracking.addresses import REGISTRY, is_database
from search.tracking.ui import View

log = logging.getLogger(__name__)

DEFAULT_PORT = 5000

# MLflow keeps a table's layout, and the choice between its GenAI and training pages, only in the browser. Every
# study on this port shares that memory. What the user changes there stays, until another study is shown.
_OPENING = jinja2.Environment().from_string("""<script>
const table = JSON.stringify({{ view.table | tojson }});
const experiments = JSON.stringify({{ view.experiments | tojson }}.sort());
if (localStorage.cdcls !== experiments + table) {
  localStorage.cdcls = experiments + table;
  localStorage[`MLflowLocalStorage-1.1-ExperimentPage-${experiments}-ReactComponentState`] = table;
  localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
  localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = true;  // its panel would hide a third of the table
}
if (!location.hash) history.replaceState(null, "", {{ view.page | tojson }});
</script>""")


def listening(wanted: int | None) -> socket.socket:
    """A socket on the wanted port, or on the next free one."""
    first = wanted or DEFAULT_PORT
    for port in range(first, min(first + 100, 65536)):
        with suppress(OSError):
            listener = socket.create_server(("127.0.0.1", port))
            if port != first:
                log.warning("Port %d is busy, so the UI uses %d.", first, port)
            return listener
    raise InputError(f"Port {first} and those after it are busy. Choose another with --port.")


def serve(view: View, listener: socket.socket) -> None:
    """Run MLflow's server until a signal. Without its job runner and more workers, it needs far less memory."""
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    import uvicorn

    with warnings.catch_warnings(action="ignore"):  # of its own use of its libraries
        from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR, REGISTRY_STORE_URI_ENV_VAR, app
        from mlflow.server.fastapi_app import app as application

    os.environ[BACKEND_STORE_URI_ENV_VAR] = view.store.uri
    os.environ[ARTIFACT_ROOT_ENV_VAR] = view.store.artifact_location or view.store.uri
    if is_database(view.store.registry):
        os.environ[REGISTRY_STORE_URI_ENV_VAR] = view.store.registry
    elif view.store.registry != view.store.uri:
        log.warning(
            "This UI cannot register models in the registry that %s names. Use `cdcls export --register NAME` for "
            "that.",
            REGISTRY,
        )
    front = Path(str(app.static_folder), "index.html").read_text()
    app.view_functions["serve"] = lambda: front.replace("</head>", f"{_OPENING.render(view=view)}</head>")
    config = uvicorn.Config(application, lifespan="off", log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])

"""MLflow's UI: what it is to show, and its server."""

import json
import logging
import os
import re
import secrets
import socket
import sys
import tempfile
import time
import warnings
import webbrowser
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from cdcls.bucket import bucket_of
from cdcls.errors import InputError, counted
from cdcls.storage import digest
from search.polling import Poller
from search.record import Manifest, Record, has_driver, is_writable, read_manifest
from search.record.lock import StudyInUseError, mlflow_lock, up_to_date
from search.results.outcome import TRIAL_COLUMNS
from search.tracking.content import ORDER_TAG, STUDY_TAG
from search.tracking.experiment import find_experiment
from search.tracking.mirror import Mirror
from search.tracking.models import WriteBest
from search.tracking.store import REGISTRY, Store, is_database, scheme_of

log = logging.getLogger(__name__)

_POLL = 5.0  # seconds
_CHANGE = re.compile(r"/mlflow/(runs|registered-models|model-versions)/(?!search|get)")


class View(NamedTuple):
    """What the UI is to show: a store that is up to date, and a table of runs with the best model on top."""

    store: Store
    experiments: list[str]
    table: dict[str, Any]  # as MLflow's page keeps it: the order, the columns and their widths

    @property
    def page(self) -> str:
        """The end of the address."""
        if len(self.experiments) == 1:
            return f"#/experiments/{self.experiments[0]}/runs?workflowType=machine_learning"
        return f"#/compare-experiments/s?experiments={quote(json.dumps(self.experiments))}"

    def on_server(self) -> str:
        """Where the runs are on someone else's server: a link to our view of the table, which is stored there."""
        if scheme_of(self.store.uri) not in ("http", "https"):
            name = self.store.client().get_experiment(self.experiments[0]).name
            return f"Open the experiment {name!r} in the MLflow UI of {self.store.redacted(self.store.uri)}."
        log.info(
            'To keep the columns after Back or a reload, click "Override saved view". '
            'Without this link, the runs are under "Model training", at the top left.'
        )
        key = f"cdcls-{digest(self.table['searchFilter'])[:8]}"
        tag = f"mlflow.sharedViewState.{key}"
        self.store.client().set_experiment_tag(self.experiments[0], tag, json.dumps(self.table))
        return f"{re.sub(r'//[^/]*@', '//', self.store.uri).rstrip('/')}/{self.page}&viewStateShareKey={key}"


@contextmanager
def caught_up(folder: Path, write_best: WriteBest) -> Iterator[Mirror]:
    """Bring MLflow up to date with a study that has no driver. One that starts meanwhile takes over afterwards."""
    read_manifest(folder := up_to_date(folder))
    with mlflow_lock(folder):
        if has_driver(folder):
            raise StudyInUseError(folder)
        record, store = Record.open(folder), Store(folder)
        try:
            mirror = Mirror(store, record)
            mirror.catch_up(record, write_best)
            yield mirror
        except InputError:
            raise
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            if has_driver(folder):  # it has cleared away the files that we were writing
                raise StudyInUseError(folder) from None
            problem = store.redacted(f"MLflow at {store.uri} cannot be written to ({error}).")
            raise OSError(f"{problem} Check that it can be reached and that you may write to it.") from None


@contextmanager
def viewing(folders: list[Path], write_best: WriteBest) -> Iterator[View]:
    """Yield what the UI is to show. Several studies, or one that cannot hold a database, go to a temporary store."""
    records = [Record.open(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    folders = [record.folder for record in records]
    writable = is_writable(folders[0], "mlflow.lock", "mlflow", "mlflow/mlflow.db")
    if bucket_of(folders[0]) and has_driver(folders[0]) and not Store(folders[0]).external:
        writable = False  # the database is on the driver's machine
    if len(folders) == 1 and writable and not Store(folders[0]).lacks_locks:
        with suppress(StudyInUseError), caught_up(folders[0], write_best) as mirror:
            if mirror.deleted:
                runs = counted(len(mirror.deleted), "deleted run")
                log.info('The table leaves out %s of this study. Restore runs under "State: Deleted".', runs)
        store, manifest = Store(folders[0]), records[0].manifest
        only_ours = f"tags.`{STUDY_TAG}` = '{manifest.id}'" if store.external else ""
        yield View(store, [_experiment_of(store, manifest)], _table(records) | {"searchFilter": only_ours})
        return
    log.info("Copying the runs to a temporary store. They can be read there, but not changed or registered.")
    with tempfile.TemporaryDirectory(prefix="cdcls-ui-", ignore_cleanup_errors=True) as scratch:
        store, experiments = Store(Path(scratch), temporary=True), []
        shared = os.path.commonpath([folder.resolve().parent for folder in folders])
        for record in records:
            mirror = Mirror(store, record, str(record.folder.resolve().relative_to(shared)))
            _follow(mirror, record, write_best)
            experiments.append(mirror.experiment)
        yield View(store, experiments, _table(records))


def _follow(mirror: Mirror, record: Record, write_best: WriteBest) -> None:
    """Copy a study now, then its news while it runs, and once more when it has ended."""

    def copy_news() -> None:
        nonlocal record
        if record.manifest.state == "running" or has_driver(record.folder):
            mirror.catch_up(latest := Record.open(record.folder), write_best)
            record = latest

    mirror.catch_up(record, write_best)
    Poller("mlflow", _POLL, copy_news).start()


def _experiment_of(store: Store, manifest: Manifest) -> str:
    for _ in range(120):  # a driver that has just started is still creating it
        ready = store.external or store.database.exists()
        try:
            if ready and (experiment := find_experiment(store, manifest)):
                return experiment.experiment_id
        except InputError:
            raise
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            log.debug("MLflow does not answer yet: %s", store.describe(error))
        time.sleep(0.5)
    raise OSError(store.redacted(f"MLflow at {store.uri} does not have this study yet. Try again later."))


def _table(records: list[Record]) -> dict[str, Any]:
    """The columns and order of MLflow's table."""
    widths = {"tags.`study`": 90} if len(records) > 1 else {}
    widths |= {"tags.`result`": 280, "tags.`cautions`": 86, "metrics.`score`": 66, "metrics.`test_score`": 90}
    for study in (record.manifest.study for record in records):
        widths |= {f"params.`{name}`": 20 + 7 * len(name) for name in [*study.space, *study.tune, *study.set_by_arms()]}
    widths |= {f"tags.`{name}`": 90 for name in TRIAL_COLUMNS}
    fixed_columns = {"runDateAndNestInfo": 40, "attributes.`Run Name`": 230}
    return {
        "orderByKey": f"tags.`{ORDER_TAG}`",
        "orderByAsc": False,
        "selectedColumns": list(widths),
        "columnOrder": [*fixed_columns, *widths, "duration"],
        "columnWidths": fixed_columns | widths,
    }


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
if (!location.hash) history.replaceState(null, "", location.search + {{ view.page | tojson }});
</script>""")


def _listening(first: int) -> socket.socket:
    """A socket on this port, or on the next free one."""
    for port in range(first, min(first + 100, 65536)):
        with suppress(OSError):
            listener = socket.create_server(("127.0.0.1", port))
            if port != first:
                log.warning("Port %d is busy, so the UI uses %d.", first, port)
            return listener
    raise InputError(f"Port {first} and those after it are busy. Choose another with --port.")


class Doorkeeper:
    """Lets in whoever has the printed token, as Jupyter does: on a shared machine, every user can reach loopback.

    It also refuses the changes that would not be kept.
    """

    def __init__(self, store: Store, port: int) -> None:
        self.store, self.cookie = store, f"cdcls-{port}"
        self.token = secrets.token_urlsafe(24)
        self.first_visit = secrets.token_urlsafe(24)  # works once, as others can read a browser's command line

    async def __call__(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if not self._admits(request):
            return PlainTextResponse("Open the whole address that `cdcls ui` printed, with its token.", 401)
        change = None if request.method == "GET" else _CHANGE.search(request.url.path)
        if change and (refusal := self._refusal(of_models=change[1] != "runs")):
            return JSONResponse({"error_code": "INVALID_STATE", "message": refusal}, 400)
        if change and change[1] != "runs":  # another machine may have registered a model meanwhile
            await run_in_threadpool(self.store.keep_models)
        response = await answer(request)
        if change and change[1] != "runs":
            await run_in_threadpool(self.store.keep_models)
        if "token" in request.query_params:
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="strict")
        return response

    def _admits(self, request: Request) -> bool:
        offered = [request.query_params.get("token"), request.headers.get("authorization", "").removeprefix("Bearer ")]
        if request.headers.get("sec-fetch-site") != "same-site":  # a page on another port gets our cookie sent too
            offered.append(request.cookies.get(self.cookie))

        def has(token: str) -> bool:
            return any(secrets.compare_digest(token.encode(), each.encode()) for each in offered if each)

        if has(self.first_visit):
            self.first_visit = self.token
            return True
        return has(self.token)

    def _refusal(self, *, of_models: bool) -> str | None:
        store = self.store
        if store.temporary:
            return "This UI shows a temporary copy, which keeps no change. Open one writable study with `cdcls ui`."
        if of_models and store.registry != store.uri and not (store.external and is_database(store.registry)):
            return f"This UI cannot change the registry that {REGISTRY} names. Use `cdcls export --register NAME`."
        return None


def serve(view: View, port: int | None, *, browser: bool) -> None:
    """Print the address, and run MLflow's own server in this process, on loopback, until a signal."""
    listener = _listening(port or 5000)
    port = listener.getsockname()[1]
    doorkeeper = Doorkeeper(view.store, port)
    print(f"http://127.0.0.1:{port}/?token={doorkeeper.token}{view.page}", flush=True)
    tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
    log.info("Ctrl-C stops it. From another machine, first run: %s", tunnel)
    on_desktop = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if browser and on_desktop and sys.stdout.isatty():
        webbrowser.open(f"http://127.0.0.1:{port}/?token={doorkeeper.first_visit}{view.page}")

    # Without its job runner and more workers, MLflow's server needs far less memory.
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    import uvicorn

    with warnings.catch_warnings(action="ignore"):  # of its own use of its libraries
        from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR, REGISTRY_STORE_URI_ENV_VAR, app
        from mlflow.server.fastapi_app import app as application

    os.environ[BACKEND_STORE_URI_ENV_VAR] = view.store.uri
    os.environ[ARTIFACT_ROOT_ENV_VAR] = view.store.artifact_location or view.store.uri
    if is_database(view.store.registry):
        os.environ[REGISTRY_STORE_URI_ENV_VAR] = view.store.registry
    front = Path(str(app.static_folder), "index.html").read_text()
    app.view_functions["serve"] = lambda: front.replace("</head>", f"{_OPENING.render(view=view)}</head>")
    application.middleware("http")(doorkeeper)
    config = uvicorn.Config(application, ws="none", lifespan="off", log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])

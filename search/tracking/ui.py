"""What MLflow's UI is to show: a store that is up to date, and a table of runs with the winner on top."""

import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from cdcls.digests import digest
from cdcls.errors import InputError, counted
from search.kinds import kind_of
from search.polling import Poller
from search.record import Manifest, Record, has_driver, is_writable, read_manifest
from search.record.lock import StudyInUseError, mlflow_lock
from search.tracking.addresses import scheme_of
from search.tracking.content import ORDER_TAG, STUDY_TAG
from search.tracking.experiment import find_experiment
from search.tracking.mirror import Mirror
from search.tracking.models import WriteBest
from search.tracking.store import Store

log = logging.getLogger(__name__)

_POLL = 5.0  # seconds


class View(NamedTuple):
    store: Store
    experiments: list[str]
    table: dict[str, Any]  # as MLflow's page keeps it: the order, the columns and their widths

    @property
    def page(self) -> str:
        """The part of the address after the host."""
        if len(self.experiments) == 1:
            return f"/#/experiments/{self.experiments[0]}/runs?workflowType=machine_learning"
        return f"/#/compare-experiments/s?experiments={quote(json.dumps(self.experiments))}"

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
        return f"{re.sub(r'//[^/]*@', '//', self.store.uri).rstrip('/')}{self.page}&viewStateShareKey={key}"


@contextmanager
def caught_up(folder: Path, write_best: WriteBest) -> Iterator[Mirror]:
    """Bring MLflow up to date with a study that has no driver. One that starts meanwhile takes over afterwards."""
    read_manifest(folder)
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
    folders = list({folder.resolve(): folder for folder in folders}.values())
    records = [Record.open(folder) for folder in folders]
    writable = is_writable(folders[0], "mlflow.lock", "mlflow", "mlflow/mlflow.db")
    if len(folders) == 1 and writable and not Store(folders[0]).lacks_locks:
        with suppress(StudyInUseError), caught_up(folders[0], write_best) as mirror:
            if mirror.deleted:
                runs = counted(len(mirror.deleted), "deleted run")
                log.info('The table leaves out %s of this study. Restore runs under "State: Deleted".', runs)
        store, manifest = Store(folders[0]), records[0].manifest
        only_ours = f"tags.`{STUDY_TAG}` = '{manifest.id}'" if store.external else ""
        yield View(store, [_experiment_of(store, manifest)], _table(records) | {"searchFilter": only_ours})
        return
    log.info("Copying the runs to a temporary store. What you change or register in the UI is not kept.")
    with tempfile.TemporaryDirectory(prefix="cdcls-ui-", ignore_cleanup_errors=True) as scratch:
        store, mirrors = Store(Path(scratch), local=True), {}
        for folder, record, name in zip(folders, records, _names(folders), strict=True):
            mirrors[folder] = Mirror(store, record, name)
            mirrors[folder].catch_up(record, write_best)
        running = {record.folder for record in records if record.manifest.state == "running"}
        for folder, mirror in mirrors.items():
            Poller("mlflow", _POLL, partial(_follow, folder, mirror, running, write_best)).start()
        yield View(store, [mirror.experiment for mirror in mirrors.values()], _table(records))


def _names(folders: list[Path]) -> list[str]:
    """The part of each path that tells it from the others."""
    shared = os.path.commonpath([folder.resolve().parent for folder in folders])
    return [str(folder.resolve().relative_to(shared)) for folder in folders]


def _follow(folder: Path, mirror: Mirror, running: set[Path], write_best: WriteBest) -> None:
    """Copy a study's news while it runs, and once more when it has ended."""
    if folder in running or has_driver(folder):
        running.add(folder)
        mirror.catch_up(record := Record.open(folder), write_best)
        if record.manifest.state != "running":
            running.remove(folder)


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
    """The columns and order of MLflow's table. Settings in which the winner departs from the fixed ones come first."""
    varied: dict[str, bool] = {}
    for record in records:
        study, best = record.manifest.study, kind_of(record).best_trial()
        fixed, won = study.trial.dotted(), (best.settings if best else study.trial).dotted()
        for name in [*study.space, *study.tune, *study.set_by_arms()]:
            varied[name] = varied.get(name, False) or won.get(name) != fixed.get(name)
    settings = {f"params.`{name}`": 20 + 7 * len(name) for name in sorted(varied, key=lambda name: not varied[name])}
    widths = {"tags.`study`": 90} if len(records) > 1 else {}
    widths |= {"tags.`result`": 280, "tags.`cautions`": 86}
    widths |= {"metrics.`score`": 66, "metrics.`test_score`": 90, **settings, "tags.`state`": 90, "tags.`epochs`": 70}
    fixed_columns = {"runDateAndNestInfo": 40, "attributes.`Run Name`": 230}
    return {
        "orderByKey": f"tags.`{ORDER_TAG}`",
        "orderByAsc": False,
        "selectedColumns": list(widths),
        "columnOrder": [*fixed_columns, *widths, "duration"],
        "columnWidths": fixed_columns | widths,
    }

"""Making MLflow's runs match the record. Any call may be cut short and made again: no run is doubled.

A run that someone has deleted stays deleted, and catches up if it is restored. A name, description or other tag
that someone has changed stays too.
"""

import json
import logging
import math
import re
import threading
import time
from pathlib import Path
from typing import Any

from cdcls.errors import InputError
from cdcls.storage import digest
from search.kinds import kind_of
from search.polling import Poller
from search.record import Record, Trial
from search.record.folder import read_trial
from search.record.lock import lost_lease, mlflow_lock
from search.tracking import models
from search.tracking.content import (
    NOTE_TAG,
    PARENT_TAG,
    STATUS,
    STUDY_TAG,
    TRIAL_TAG,
    RunContent,
    Tags,
    result_tags,
    shortened,
    study_content,
    trial_content,
)
from search.tracking.experiment import ASKED_TAG, experiment_name, open_experiment, own_experiment, study_runs
from search.tracking.models import WriteBest
from search.tracking.store import Store

log = logging.getLogger(__name__)


_REVISION = "cdcls.revision"
_WRITTEN = "cdcls.written"  # a digest of each tag as we wrote it
_NAME = "mlflow.runName"
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")  # MLflow's errors for which trying again is no use


class Mirror:
    def __init__(self, store: Store, record: Record, name: str | None = None) -> None:
        """With a `name`, the study goes by that, in an experiment of its own."""
        store.prepare()
        self.store, self.manifest, self.client = store, record.manifest, store.client()
        self.name = name or self.manifest.name
        self.experiment = own_experiment(store, name) if name else open_experiment(store, self.manifest)
        self.deleted: set[str] = set()  # keys of `_runs`
        self._runs: dict[str, tuple[str, dict[str, str]]] = {}  # trial number or "study" → run id, tags
        self._sent: dict[str, set[Any]] = {}
        self._results: dict[int, Tags] = {}  # by trial
        self._told_of_refusal = False
        self._find_runs()
        self.write_study(record)

    @property
    def parent(self) -> str:
        return self._runs["study"][0]

    def write_study(self, record: Record) -> None:
        """Write the parent run, and give the best trial and the tested ones their results."""
        self.manifest = record.manifest
        content = self._retracting_scores(study_content(record, self.name))
        content.tags[ASKED_TAG] = experiment_name(self.manifest)
        self._write("study", content, {"kind": "study"})
        if "study" not in self.deleted and "cdcls.inputs" not in self._runs["study"][1]:
            self._log_datasets(self.parent)
            self._tag("study", "cdcls.inputs", "logged")
        before, self._results = self._results, result_tags(record)
        for number in before | self._results:
            self.write_trial(record.trials[number])

    def write_trial(self, trial: Trial) -> None:
        """Write a trial's run. One that MLflow refuses does not hold up the others."""
        from mlflow.exceptions import MlflowException

        content = trial_content(trial, self.manifest, self._results.get(trial.number, {}))
        content.tags[PARENT_TAG] = self.parent
        try:
            self._write(str(trial.number), content, {TRIAL_TAG: str(trial.number)})
        except MlflowException as error:
            if error.error_code not in _REFUSALS:
                raise
            if not self._told_of_refusal:
                reason = self.store.describe(error)
                log.warning(
                    "MLflow refuses trial %d's run (%s), so the UI will lack it. `cdcls status` still shows that "
                    "trial's results.",
                    trial.number,
                    reason,
                )
            self._told_of_refusal = True

    def write_artifacts(self, record: Record, write_best: WriteBest) -> None:
        """Upload the report, and the best trial's settings and export. A proxy trial is no winner, and has neither."""
        if (report := record.folder / "report.html").exists() and "study" not in self.deleted:
            self.client.log_artifact(self.parent, str(report))
        best = kind_of(record).best_trial()
        if best and not best.proxy:
            models.upload_best(self.store, record, best, (self.parent, self._run_of(best.number)), write_best)

    def catch_up(self, record: Record, write_best: WriteBest) -> None:
        self.write_study(record)
        for trial in record.trials:
            self.write_trial(trial)
        if record.manifest.state != "running":
            try:
                self.write_artifacts(record, write_best)
            except InputError as error:
                log.warning(
                    "The best trial's model was not uploaded to MLflow: %s Once that is fixed, `cdcls ui` uploads it.",
                    error,
                )

    def register(self, name: str, export: Path, number: int) -> str:
        """Add a trial's export to the model registry, and return its version."""
        return models.register(self.store, name, export, number, self._run_of(number))

    def _run_of(self, number: int) -> str:
        if str(number) not in self._runs:
            raise InputError(
                f"MLflow has no run for trial {number}, so its model cannot be stored there. To save it as a folder, "
                "run `cdcls export` without --register."
            )
        return self._runs[str(number)][0]

    def _find_runs(self) -> None:
        runs = study_runs(self.store, self.manifest, [self.experiment])
        for run in sorted(runs, key=lambda run: (run.info.lifecycle_stage != "active", -len(run.data.tags))):
            key, active = run.data.tags.get(TRIAL_TAG, "study"), run.info.lifecycle_stage == "active"
            if key not in self._runs:
                self._runs[key] = run.info.run_id, run.data.tags
                if not active:
                    self.deleted.add(key)
            elif active:
                self.client.delete_run(run.info.run_id)  # a slow server made it after we had given up

    def _write(self, key: str, content: RunContent, identity: dict[str, str]) -> None:
        from mlflow.exceptions import MlflowException

        if key in self.deleted:
            return
        content.tags["study"] = self.name
        content = content.within_limits()
        if key not in self._runs:
            tags = identity | {STUDY_TAG: self.manifest.id, _WRITTEN: _mark(_NAME, content.name)}
            run = self.client.create_run(self.experiment, int(1000 * content.started), tags, content.name)
            self._runs[key] = run.info.run_id, tags
        try:
            self._send(key, content)
        except MlflowException as error:
            if error.error_code not in _REFUSALS or self._is_active(key):
                raise
            self.deleted.add(key)

    def _is_active(self, key: str) -> bool:
        return self.client.get_run(self._runs[key][0]).info.lifecycle_stage == "active"

    def _send(self, key: str, content: RunContent) -> None:
        from mlflow.entities import Metric, Param, RunTag

        revision = digest(content)
        run_id, tags = self._runs[key]
        if tags.get(_REVISION) == revision:
            return
        run = self.client.get_run(run_id)  # someone may have edited it since
        tags = run.data.tags | {_NAME: run.info.run_name}
        self._runs[key] = run_id, tags
        wanted = {_NAME: content.name} | content.tags
        ours = _our_tags(tags, wanted)
        for tag in ours - wanted.keys():
            self.client.delete_tag(run_id, tag)
        changed = {tag: value for tag, value in wanted.items() if tag in ours or tag not in tags}
        if _WRITTEN not in tags and NOTE_TAG in ours:  # it may have been edited
            changed["earlier description"] = tags[NOTE_TAG]
        changed[_WRITTEN] = shortened(" ".join(_mark(*tag) for tag in wanted.items()), 5000)
        changed = {tag: value for tag, value in changed.items() if tags.get(tag) != value}
        if _NAME in changed:
            self.client.update_run(run_id, name=changed.pop(_NAME))
        sent = self._sent.setdefault(key, set())
        self.client.log_batch(
            run_id,
            [Metric(*metric) for metric in content.metrics if metric not in sent],
            [Param(*param) for param in content.params.items() if param not in sent],
            [RunTag(*tag) for tag in changed.items()],
        )
        sent.update(content.metrics, content.params.items())
        status = STATUS[content.state]
        if status not in ("RUNNING", "SCHEDULED"):
            # The time that a trial spent waiting, or between launches, is left out of its duration.
            self.client.set_terminated(run_id, status, int(1000 * content.started) + round(1000 * content.seconds))
            self.client.set_tag(run_id, _REVISION, revision)  # last, so that it vouches for the rest
        elif tags.get("state") != content.state:
            self.client.update_run(run_id, status)
            if _REVISION in tags:
                self.client.set_tag(run_id, _REVISION, "")
        tags[_REVISION] = revision

    def _retracting_scores(self, content: RunContent) -> RunContent:
        """A metric cannot be deleted, so the test score of a winner that was overtaken gives way to NaN."""
        if "study" not in self._runs or not content.metrics or "best_test_score" in (row[0] for row in content.metrics):
            return content
        if "best_test_score" not in self.client.get_run(self.parent).data.metrics:
            return content
        _, _, milliseconds, step = content.metrics[0]
        return content._replace(metrics=[*content.metrics, ("best_test_score", math.nan, milliseconds, step)])

    def _tag(self, key: str, name: str, value: str) -> None:
        run, tags = self._runs[key]
        self.client.set_tag(run, name, value)
        tags[name] = value

    def _log_datasets(self, run: str) -> None:
        """Log the datasets' names, counts and fingerprints. No image goes to MLflow."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        study, source = self.manifest.study, self.manifest.source
        used = [
            (name, study.targets[name].path, info, f"target ({study.targets[name].role})")
            for name, info in self.manifest.targets.items()
        ]
        used += [("source", study.source.path, source, "training")] if study.source and source else []
        inputs = [
            DatasetInput(
                Dataset(
                    shortened(name),
                    info.fingerprint,
                    "local",
                    json.dumps({"uri": path}),
                    profile=json.dumps({"num_rows": info.images, "classes": len(info.classes)}),
                ),
                [InputTag("mlflow.data.context", context)],
            )
            for name, path, info, context in used
        ]
        self.client.log_inputs(run, inputs)


def _mark(tag: str, value: str) -> str:
    return digest([tag, value])[:6]


def _our_tags(tags: dict[str, str], wanted: dict[str, str]) -> set[str]:
    """Those of a run's tags that we wrote, and that nobody has changed."""
    if _WRITTEN in tags:
        marks = set(tags[_WRITTEN].split())
        return {tag for tag, value in tags.items() if _mark(tag, value) in marks}
    # An earlier release wrote this run, and left no marks.
    ours = {tag for tag in tags if tag in wanted or re.fullmatch(r"best(\..+)?|result|cautions|error", tag)}
    ours -= {_NAME, NOTE_TAG}
    if re.match(rf"(★ )?{re.escape(tags.get(TRIAL_TAG) or tags.get('study', ''))}( |: |$)", tags[_NAME]):
        ours.add(_NAME)
    if NOTE_TAG in tags and ("best" in tags or TRIAL_TAG not in tags):
        ours.add(NOTE_TAG)
    return ours


# A thread that keeps MLflow up with the record, so that no trial ever waits for it.

_ROUND, _RETRY, _DESCRIBE, _AWAIT_REMEDY = 1.0, 5.0, 20.0, 60.0  # seconds
_PATIENCE, _HURRIED_PATIENCE = 60.0, 8.0  # with a server, once the study has ended
_UPLOAD_PATIENCE = 600.0
_BEHIND = "MLflow is behind: {}. The same command, or `cdcls ui`, brings it up to date."


class Tracker:
    def __init__(self, folder: Path, write_best: WriteBest) -> None:
        self.folder, self.store, self.write_best = folder, Store(folder), write_best
        self._behind: set[int] = set()
        self._lock = threading.Lock()
        self._poller = Poller("mlflow", _ROUND, self._update, last_poll=lambda: self._update(last=True))
        self._mirror: Mirror | None = None
        self._next_description = time.monotonic() + _DESCRIBE
        self._with_artifacts = self._uploading = self._caught_up = self._warned = False
        self._problem = _BEHIND.format("it is slow to answer")

    def trial_changed(self, number: int) -> None:
        with self._lock:
            self._behind.add(number)

    def start(self) -> None:
        self._poller.start()

    def finish(self, *, hurried: bool) -> None:
        if not self._poller.is_alive():
            return
        self._with_artifacts = not hurried
        if hurried:
            self._poller.stop(_HURRIED_PATIENCE)
        else:
            self._poller.stop(_PATIENCE if self.store.external else None)
        if self._uploading:
            self._poller.join(_UPLOAD_PATIENCE)
        if not self._caught_up and not lost_lease(self.folder):
            log.warning("%s", self._problem)

    def _update(self, *, last: bool = False) -> None:
        """Send what has changed. It is read from disk, so that no object is shared with the driver's thread."""
        if lost_lease(self.folder):
            return
        try:
            self._mirror = mirror = self._mirror or self._connect()
            self._send_trials(mirror)
            if last or time.monotonic() > self._next_description:
                mirror.write_study(record := Record.open(self.folder))
                self._next_description = time.monotonic() + _DESCRIBE
            if last and self._with_artifacts:
                self._uploading = True
                mirror.write_artifacts(record, self.write_best)
            self._caught_up, self._poller.interval = last, _ROUND
        except InputError as error:
            self._mirror, self._poller.interval = None, _AWAIT_REMEDY
            self._problem = f"MLflow does not get all of this study. {error}"
            self._warn_once(self._problem, last=last)
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            self._mirror, self._poller.interval = None, _RETRY
            reason = self.store.describe(error)
            self._problem = _BEHIND.format(reason)
            self._warn_once(f"MLflow cannot be written to, and will catch up later: {reason}", last=last)

    def _warn_once(self, text: str, *, last: bool) -> None:
        if not self._warned and not last:  # after the last round, `finish` says it
            log.warning("%s", text)
        self._warned = True

    def _connect(self) -> Mirror:
        """Connect to MLflow, and queue every trial: its run, its parent or the whole database may be gone."""
        with mlflow_lock(self.folder):  # a `cdcls ui` that started before this driver may still be writing
            record = Record.open(self.folder)
            with self._lock:
                self._behind.update(trial.number for trial in record.trials)
            return Mirror(self.store, record)

    def _send_trials(self, mirror: Mirror) -> None:
        with self._lock:
            numbers, self._behind = sorted(self._behind, reverse=True), set()
        try:
            while numbers:
                mirror.write_trial(read_trial(self.folder, numbers[-1]))
                numbers.pop()
        finally:
            with self._lock:
                self._behind.update(numbers)

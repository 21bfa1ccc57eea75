"""Making MLflow's runs match the record. Any call may be cut short and made again: no run is doubled.

A run that someone has deleted stays deleted, and catches up if it is restored. A name, description or other tag
that someone has changed stays too.
"""

import json
import logging
import math
import queue
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdcls.errors import InputError
from cdcls.storage import digest
from search.kinds import kind_of
from search.polling import Poller
from search.record import Record, Trial
from search.record.folder import read_trial
from search.record.lock import lost_lease, mlflow_lock
from search.results.outcome import outcome_of
from search.tracking import content, models
from search.tracking.content import NOTE_TAG, PARENT_TAG, STUDY_TAG, TRIAL_TAG, RunContent, Tags, shortened
from search.tracking.experiment import ASKED_TAG, experiment_name, named_experiment, open_experiment, study_runs
from search.tracking.models import WriteBest
from search.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run

log = logging.getLogger(__name__)

_REVISION = "cdcls.revision"
_WRITTEN = "cdcls.written"  # a digest of each tag as we wrote it
_NAME = "mlflow.runName"
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")  # MLflow's errors for which trying again is no use

# MLflow has no word for pruned, dropped or interrupted. They are KILLED, and the `state` tag tells them apart.
_UNDER_WAY = {"waiting": "SCHEDULED", "running": "RUNNING"}
_ENDED = {"complete": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}

_ROUND, _RETRY, _DESCRIBE, _AWAIT_REMEDY = 1.0, 5.0, 20.0, 60.0  # seconds
_PATIENCE, _HURRIED_PATIENCE, _UPLOAD_PATIENCE = 60.0, 8.0, 600.0  # with a server, once the study has ended
_BEHIND = "MLflow is behind: {}. The same command, or `cdcls ui`, brings it up to date."


class Mirror:
    def __init__(self, store: Store, record: Record, name: str | None = None) -> None:
        """With a `name`, the study goes by that, in an experiment of its own."""
        store.prepare()
        self.store, self.manifest, self.client = store, record.manifest, store.client()
        self.name = name or self.manifest.name
        self.experiment = named_experiment(store, f"cdcls {name}") if name else open_experiment(store, self.manifest)
        self.runs: dict[str, str] = {}  # a trial's number, or "study" → the id of its run
        self.deleted: set[str] = set()  # keys of `runs`
        self._revisions: dict[str, str | None] = {}  # a digest of what each run shows
        self._sent: dict[str, set[Any]] = {}  # each run's metrics and parameters
        self._results: dict[int, Tags] = {}  # by trial
        self._told_of_refusal = False
        runs = study_runs(store, self.manifest, [self.experiment])
        for run in sorted(runs, key=lambda run: (run.info.lifecycle_stage != "active", -len(run.data.tags))):
            key, active = run.data.tags.get(TRIAL_TAG, "study"), run.info.lifecycle_stage == "active"
            if key not in self.runs:
                self.runs[key], self._revisions[key] = run.info.run_id, run.data.tags.get(_REVISION)
                if not active:
                    self.deleted.add(key)
            elif active:
                self.client.delete_run(run.info.run_id)  # a slow server made it after we had given up
        self.write_study(record)
        inputs = self.client.get_run(self.runs["study"]).inputs
        if "study" not in self.deleted and not (inputs and inputs.dataset_inputs):
            self._log_datasets()

    def write_study(self, record: Record) -> None:
        """Write the study's own run, and give the best trial and the tested ones their results."""
        self.manifest, outcome = record.manifest, outcome_of(record)
        shown = content.study_content(outcome, self.name)
        shown.tags[ASKED_TAG] = experiment_name(self.manifest)
        self._write("study", shown, {"kind": "study"})
        before, self._results = self._results, content.result_tags(outcome)
        for number in before | self._results:
            self.write_trial(record.trials[number])

    def write_trial(self, trial: Trial) -> None:
        shown = content.trial_content(trial, self.manifest, self._results.get(trial.number, {}))
        shown.tags[PARENT_TAG] = self.runs["study"]
        self._write(str(trial.number), shown, {TRIAL_TAG: str(trial.number)})

    def write_artifacts(self, record: Record, write_best: WriteBest) -> None:
        """Upload the report, and the best trial's settings and export. A proxy trial is no winner, and has neither."""
        if (report := record.folder / "report.html").exists() and "study" not in self.deleted:
            self.client.log_artifact(self.runs["study"], str(report))
        best = kind_of(record).best_trial()
        if best and not best.proxy:
            models.upload_best(self.store, record, best, (self.runs["study"], self.runs[str(best.number)]), write_best)

    def catch_up(self, record: Record, write_best: WriteBest) -> None:
        self.write_study(record)
        for trial in record.trials:
            self.write_trial(trial)
        try:
            if record.manifest.state != "running":
                self.write_artifacts(record, write_best)
        except InputError as error:
            log.warning("The best model was not uploaded to MLflow: %s Once that is fixed, run `cdcls ui`.", error)

    def register(self, name: str, export: Path, number: int) -> str:
        """Add a trial's export to the model registry, and return its version."""
        if str(number) in self.deleted:
            raise InputError(f"Trial {number}'s run was deleted in MLflow. Restore it there to register its model.")
        return models.register(self.store, name, export, self.runs[str(number)])

    def _write(self, key: str, shown: RunContent, identity: Tags) -> None:
        """Write a run. One that MLflow refuses does not hold up the others."""
        from mlflow.exceptions import MlflowException

        shown.tags["study"] = self.name
        shown = shown.within_limits()
        if key in self.deleted or self._revisions.get(key) == digest(shown):
            return
        if key not in self.runs:
            tags = identity | {STUDY_TAG: self.manifest.id, _WRITTEN: _mark(_NAME, shown.name)}
            run = self.client.create_run(self.experiment, int(1000 * shown.started), tags, shown.name)
            self.runs[key] = run.info.run_id
        run = self.client.get_run(self.runs[key])  # someone may have edited or deleted it since
        if run.info.lifecycle_stage != "active":
            self.deleted.add(key)
            return
        try:
            self._send(run, shown, self._sent.setdefault(key, set()))
            self._revisions[key] = digest(shown)
        except MlflowException as error:
            if error.error_code not in _REFUSALS:
                raise
            if not self._told_of_refusal:
                reason = self.store.describe(error)
                log.warning("MLflow refuses the run %r (%s). `cdcls status` still shows it.", shown.name, reason)
            self._told_of_refusal = True

    def _send(self, run: "Run", shown: RunContent, sent: set[Any]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        run_id, tags = run.info.run_id, run.data.tags | {_NAME: run.info.run_name}
        wanted = {_NAME: shown.name} | shown.tags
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
        metrics = [Metric(*metric) for metric in shown.metrics if metric not in sent]
        if "best_test_score" in run.data.metrics and [metric[0] for metric in shown.metrics] == ["best_score"]:
            # A metric cannot be deleted, so the test score of a model that was overtaken gives way to NaN.
            metrics.append(Metric("best_test_score", math.nan, *shown.metrics[0][2:]))
        params = [Param(*param) for param in shown.params.items() if param not in sent]
        self.client.log_batch(run_id, metrics, params, [RunTag(*tag) for tag in changed.items()])
        sent.update(shown.metrics, shown.params.items())
        if (state := shown.tags["state"]) not in _UNDER_WAY:
            # The time that a trial spent waiting, or between launches, is left out of its duration.
            ended = int(1000 * shown.started) + round(1000 * shown.seconds)
            self.client.set_terminated(run_id, _ENDED.get(state, "KILLED"), ended)
            self.client.set_tag(run_id, _REVISION, digest(shown))  # last, so that it vouches for the rest
        elif run.info.status != _UNDER_WAY[state]:
            if tags.get(_REVISION):
                self.client.set_tag(run_id, _REVISION, "")
            self.client.update_run(run_id, _UNDER_WAY[state])

    def _log_datasets(self) -> None:
        """Log the datasets' names, counts and fingerprints. No image goes to MLflow."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        study, source, inputs = self.manifest.study, self.manifest.source, []
        used = [("source", study.source.path, source, "training")] if study.source and source else []
        for name, info in self.manifest.targets.items():
            used.append((name, study.targets[name].path, info, f"target ({study.targets[name].role})"))
        for name, path, info, context in used:
            profile = json.dumps({"num_rows": info.images, "classes": len(info.classes)})
            dataset = Dataset(shortened(name), info.fingerprint, "local", json.dumps({"uri": path}), profile=profile)
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
        self.client.log_inputs(self.runs["study"], inputs)


def _mark(tag: str, value: str) -> str:
    return digest([tag, value])[:6]


def _our_tags(tags: Tags, wanted: Tags) -> set[str]:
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


class Tracker:
    """A thread that keeps MLflow up with the record, so that no trial ever waits for it."""

    def __init__(self, folder: Path, write_best: WriteBest) -> None:
        self.folder, self.store, self.write_best = folder, Store(folder), write_best
        self._changed: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._poller = Poller("mlflow", _ROUND, self._update, last_poll=lambda: self._update(last=True))
        self._mirror: Mirror | None = None
        self._next_description = time.monotonic() + _DESCRIBE
        self._with_artifacts = self._uploading = self._caught_up = self._warned = False
        self._problem = _BEHIND.format("it is slow to answer")

    def trial_changed(self, number: int) -> None:
        self._changed.put(number)

    def start(self) -> None:
        self._poller.start()

    def finish(self, *, hurried: bool) -> None:
        if not self._poller.is_alive():
            return
        self._with_artifacts, patience = not hurried, _PATIENCE if self.store.external else None
        self._poller.stop(_HURRIED_PATIENCE if hurried else patience)
        if self._uploading:
            self._poller.join(_UPLOAD_PATIENCE)
        if not self._caught_up and not lost_lease(self.folder):
            log.warning("%s", self._problem)

    def _update(self, *, last: bool = False) -> None:
        if lost_lease(self.folder):
            return
        try:
            self._send_changes(last=last)
            self._caught_up, self._poller.interval = last, _ROUND
            return
        except InputError as error:
            self._poller.interval = _AWAIT_REMEDY
            self._problem = warning = f"MLflow does not get all of this study. {error}"
        except Exception as error:  # the client passes on its HTTP and database libraries' errors
            self._poller.interval, self._problem = _RETRY, _BEHIND.format(self.store.describe(error))
            warning = f"MLflow cannot be written to, and will catch up later: {self.store.describe(error)}"
        if not self._warned and not last:  # after the last round, `finish` says it
            log.warning("%s", warning)
        self._mirror, self._warned = None, True

    def _send_changes(self, *, last: bool) -> None:
        """They are read from disk, so that no object is shared with the driver's thread."""
        numbers = {self._changed.get() for _ in range(self._changed.qsize())}
        if self._mirror is None:  # any run, or the whole database, may be gone
            with mlflow_lock(self.folder):  # a `cdcls ui` that started before this driver may still be writing
                record = Record.open(self.folder)
                self._mirror, numbers = Mirror(self.store, record), {trial.number for trial in record.trials}
        for number in sorted(numbers):
            self._mirror.write_trial(read_trial(self.folder, number))
        if last or time.monotonic() > self._next_description:
            self._mirror.write_study(record := Record.open(self.folder))
            self._next_description = time.monotonic() + _DESCRIBE
        if last and self._with_artifacts:
            self._uploading = True
            self._mirror.write_artifacts(record, self.write_best)

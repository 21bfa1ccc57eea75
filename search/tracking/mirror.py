"""Making MLflow's runs match the record. Any call may be cut short and made again: no run is doubled."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cdcls.digests import digest
from cdcls.errors import InputError
from search.kinds import kind_of
from search.record import Manifest, Record, Trial
from search.tracking.content import (
    NOTE_TAG,
    PARENT_TAG,
    STATUS,
    STUDY_TAG,
    TRIAL_TAG,
    RunContent,
    study_content,
    trial_content,
)
from search.tracking.store import Store

log = logging.getLogger(__name__)

_REVISION, _EXPORTED = "cdcls.revision", "cdcls.exported"
_PASSING_TAGS = ("error", "best")  # that a run can lose again

WriteBest = Callable[[Record, Trial, Path], None]  # fills a folder with the files of the best trial


def experiment_name(manifest: Manifest) -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or f"cdcls {manifest.name}"


class Mirror:
    def __init__(self, store: Store, record: Record, name: str | None = None) -> None:
        """With a `name`, the study goes by that, in an experiment of its own."""
        store.prepare()
        self.store, self.manifest, self.client = store, record.manifest, store.client()
        self.name = name or self.manifest.name
        self.experiment = self._experiment(f"cdcls {name}" if name else experiment_name(self.manifest))
        self._runs: dict[str, tuple[str, dict[str, str]]] = {}  # trial number or "study" → run id, tags
        self._sent: dict[str, set[Any]] = {}
        self._verdicts: dict[int, str] = {}  # on the best trial alone
        self._find_runs()
        self.write_study(record)

    @property
    def parent(self) -> str:
        return self._runs["study"][0]

    def write_study(self, record: Record) -> None:
        """Write the parent run, and mark the best trial."""
        self.manifest, content, best = record.manifest, study_content(record, self.name), kind_of(record).best_trial()
        self._write("study", self._retracting_scores(content), {})
        if self._runs["study"][1].get("cdcls.inputs") is None:
            self._log_datasets(self.parent)
            self._tag("study", "cdcls.inputs", "logged")
        before, self._verdicts = self._verdicts, {best.number: content.tags[NOTE_TAG]} if best else {}
        for number in before | self._verdicts:
            self.write_trial(record.trials[number])

    def write_trial(self, trial: Trial) -> None:
        content = trial_content(trial, self.manifest, self._verdicts.get(trial.number))
        content.tags[PARENT_TAG] = self.parent  # which is made anew if someone deletes it
        self._write(str(trial.number), content, {TRIAL_TAG: str(trial.number)})

    def write_artifacts(self, record: Record, write_best: WriteBest) -> None:
        """Upload the report, and the best trial's settings and export. The weights are sent once per winner."""
        if (report := record.folder / "report.html").exists():
            self.client.log_artifact(self.parent, str(report))
        if (best := kind_of(record).best_trial()) is None:
            return
        revision, owners = (
            digest([best.number, sorted(best.results), len(record.manifest.verdicts)]),
            ("study", str(best.number)),
        )
        if all(self._runs[key][1].get(_EXPORTED) == revision for key in owners):
            return
        with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=self.store.home.parent) as scratch:
            write_best(record, best, Path(scratch))
            self.client.log_artifact(self._runs[str(best.number)][0], str(archive := Path(scratch, "model.zip")))
            archive.unlink()
            self.client.log_artifacts(self.parent, scratch)
        for key in owners:
            self._tag(key, _EXPORTED, revision)

    def catch_up(self, record: Record, write_best: WriteBest) -> None:
        self.write_study(record)
        for trial in record.trials:
            self.write_trial(trial)
        if record.manifest.state != "running":
            try:
                self.write_artifacts(record, write_best)
            except InputError as error:
                log.warning("MLflow goes without the best trial's model: %s", error)

    def register(self, name: str, export: Path, number: int) -> str:
        """Add an export to the model registry, from a copy of its own that no later winner overwrites."""
        from mlflow.exceptions import MlflowException

        run = self._runs[str(number)][0]
        try:
            if name not in (model.name for model in self.client.search_registered_models(max_results=1000)):
                self.client.create_registered_model(name)
            self.client.log_artifacts(run, str(export), "export")
            return self.client.create_model_version(
                name, f"{self.client.get_run(run).info.artifact_uri}/export", run
            ).version
        except MlflowException as error:
            raise InputError(f"The model cannot be registered as {name!r}: {self.store.redacted(error)}") from None

    def _experiment(self, name: str) -> str:
        found = self.client.get_experiment_by_name(name)
        if found and found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        kind = {"mlflow.experimentKind": "custom_model_development"}  # else the UI opens on its GenAI view
        return found.experiment_id if found else self.client.create_experiment(name, self.store.artifact_location, kind)

    def _find_runs(self) -> None:
        if not self.manifest.id.isalnum():
            raise InputError(f"The study's id {self.manifest.id!r} was not written by cdcls. Restore study.json.")
        token = None
        while True:
            query = f"tags.`{STUDY_TAG}` = '{self.manifest.id}'"
            page = self.client.search_runs([self.experiment], query, max_results=200, page_token=token)
            for run in page:
                key = run.data.tags.get(TRIAL_TAG, "study")
                if self._runs.setdefault(key, (run.info.run_id, run.data.tags))[0] != run.info.run_id:
                    self.client.delete_run(run.info.run_id)  # a slow server made it after we had given up
            if not (token := page.token):
                return

    def _write(self, key: str, content: RunContent, identity: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        content.tags["study"] = self.name
        revision = digest(content)
        if key not in self._runs:
            tags = identity | {STUDY_TAG: self.manifest.id}
            run = self.client.create_run(self.experiment, int(1000 * content.started), tags, content.name)
            self._runs[key] = run.info.run_id, tags
        run_id, tags = self._runs[key]
        if tags.get(_REVISION) == revision:
            return
        sent = self._sent.setdefault(key, set())
        self.client.log_batch(
            run_id,
            [Metric(*metric) for metric in content.metrics if metric not in sent],
            [Param(*param) for param in content.params.items() if param not in sent],
            [RunTag(*tag) for tag in content.tags.items() if tags.get(tag[0]) != tag[1]],
        )
        sent.update(content.metrics, content.params.items())
        lost = [tag for tag in _PASSING_TAGS if tag in tags and tag not in content.tags]
        for tag in [NOTE_TAG, *lost] if "best" in lost and NOTE_TAG in tags else lost:
            self.client.delete_tag(run_id, tag)
            del tags[tag]
        if tags.get("mlflow.runName", content.name) != content.name:
            self.client.update_run(run_id, name=content.name)
        status = STATUS[content.state]
        if status not in ("RUNNING", "SCHEDULED"):
            # The time that a trial spent waiting, or between launches, is left out of its duration.
            self.client.set_terminated(run_id, status, int(1000 * content.started) + round(1000 * content.seconds))
            self.client.set_tag(run_id, _REVISION, revision)  # last, so that it vouches for the rest
        elif tags.get("state") != content.state:
            self.client.update_run(run_id, status)
            if _REVISION in tags:
                self.client.set_tag(run_id, _REVISION, "")
        tags.update(content.tags | {_REVISION: revision, "mlflow.runName": content.name})

    def _retracting_scores(self, content: RunContent) -> RunContent:
        """A metric cannot be deleted, so the test score of a winner that was overtaken gives way to NaN."""
        if "study" not in self._runs or len(content.metrics) != 1:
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
                    name,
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

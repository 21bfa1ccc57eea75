"""Making MLflow's runs match the record. Any call may be cut short and made again: no run is doubled.

A run that someone has deleted stays deleted, and catches up if it is restored.
"""

import json
import logging
import math
from pathlib import Path
from typing import Any

from cdcls.digests import digest
from cdcls.errors import InputError
from search.kinds import kind_of
from search.record import Record, Trial
from search.tracking import models
from search.tracking.content import (
    NOTE_TAG,
    PARENT_TAG,
    STAR_TAGS,
    STATUS,
    STUDY_TAG,
    TRIAL_TAG,
    RunContent,
    Star,
    shortened,
    star_of,
    study_content,
    trial_content,
)
from search.tracking.experiment import ASKED_TAG, experiment_name, open_experiment, own_experiment, study_runs
from search.tracking.models import WriteBest
from search.tracking.store import Store

log = logging.getLogger(__name__)

_REVISION = "cdcls.revision"
_PASSING_TAGS = ("error", *STAR_TAGS)  # that a run can lose again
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
        self._stars: dict[int, Star] = {}  # the best trial alone has one
        self._told_of_refusal = False
        self._find_runs()
        self.write_study(record)

    @property
    def parent(self) -> str:
        return self._runs["study"][0]

    def write_study(self, record: Record) -> None:
        """Write the parent run, and mark the best trial."""
        self.manifest, star = record.manifest, star_of(record)
        content = self._retracting_scores(study_content(record, self.name))
        content.tags[ASKED_TAG] = experiment_name(self.manifest)
        self._write("study", content, {"kind": "study"})
        if "study" not in self.deleted and "cdcls.inputs" not in self._runs["study"][1]:
            self._log_datasets(self.parent)
            self._tag("study", "cdcls.inputs", "logged")
        before, self._stars = self._stars, {star.trial: star} if star else {}
        for number in before | self._stars:
            self.write_trial(record.trials[number])

    def write_trial(self, trial: Trial) -> None:
        """Write a trial's run. One that MLflow refuses does not hold up the others."""
        from mlflow.exceptions import MlflowException

        content = trial_content(trial, self.manifest, self._stars.get(trial.number))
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
            tags = identity | {STUDY_TAG: self.manifest.id}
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

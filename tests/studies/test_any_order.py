"""The real coordinator and record under several workers' reports in any order, faults, kills and edits.

The workers are stand-ins, which score by a hash of the settings.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import search
from cdcls import InputError
from search.kinds import kind_of
from search.kinds.requests import identity
from search.record import Record
from search.runner.stopping import Stop
from search.schedule.coordinator import Coordinator
from search.schedule.jobs import Failed, Trained
from search.schedule.watchdog import drop_trial
from tests.stand_in import work
from tests.toys import run_here, write_study

WORKERS = 3
STUDIES = {
    "search": {"space": {"domains.count": [0, 2, 3], "cls.block": [1, 2], "adapt.normalize": ["none", "center"]}},
    "ablation": {"arms": {"a": {}, "b": {"domains.count": 2}, "c": {"adapt.normalize": "center"}}, "seeds": 2},
}
REFUSALS = {"search": "but these trials have another", "ablation": "arms[b]"}  # of some of the edits
EDITS = {
    "search": [
        [],
        ["search.trials=6"],
        ["space.cls.block=[3]"],
        ["space.domains.count=null", "confirm.finalists=0"],
        ["confirm.max_seeds=3"],
        ["space.train.epochs=[1, 3]", "search.early_stopping=none", "search.trials=6"],
        ["search.first=[{cls.block: 3, domains.count: 3}]"],
    ],
    "ablation": [
        [],
        ["arms.b=null"],
        ["arms.b={cls.block: 2}"],
        ["arms.d={cls.block: 3}"],
        ["seeds=1"],
        ["max_seeds=3"],
    ],
}


def score_of(manifest, settings):
    return int(identity(manifest, settings), 16) % 1000 / 10


class Search(RuleBasedStateMachine):
    def __init__(self, kind, study):
        super().__init__()
        self.kind, self.study, self.out = kind, study, Path(tempfile.mkdtemp(dir=study.parent)) / "out"
        self.overrides, self.finished = [], {}  # training → its last epoch that was booked
        self.launch()

    def launch(self):
        """Whatever ran before is abandoned, as by a kill."""
        with suppress(search.StudyFailed):
            run_here(self.study, self.out, *self.overrides, stop=Stop(1e-9))
        self.record = Record.open(self.out)
        self.coordinator, self.jobs, self.stopped = Coordinator(self.record), {}, self.record.manifest.error

    @contextmanager
    def driving(self):
        try:
            yield
        except search.StudyFailed as error:
            self.record.manifest.state, self.stopped, self.jobs = "failed", str(error), {}
            self.record.save_manifest()

    @rule()
    def fill_slots(self):
        with self.driving():
            while not self.stopped and len(self.jobs) < WORKERS and (job := self.coordinator.next_job()):
                if job.training.epoch < job.settings.train.epochs:
                    running = [other.training.key for other in self.coordinator.running.values()]
                    assert running.count(job.training.key) == 1
                self.jobs[job.trial] = work(job, self.record.manifest, score_of(self.record.manifest, job.settings))

    @rule(workers=st.lists(st.integers(0, WORKERS - 1), min_size=3, max_size=12))
    def report(self, workers):
        for worker in workers:
            self.fill_slots()
            if self.jobs:
                number = self.pick(worker)
                self.handle_report(number, next(self.jobs[number]))

    @precondition(lambda self: self.jobs)
    @rule(worker=st.integers(0, WORKERS - 1), reason=st.sampled_from(["NaN", "a bug", "memory"]), late=st.booleans())
    def fail(self, worker, reason, late):
        cause = "diverged" if reason == "NaN" else "error"
        failure = Failed(reason=reason, cause=cause, in_training=not late, out_of_memory=reason == "memory")
        self.handle_report(self.pick(worker), failure)

    @precondition(lambda self: self.jobs)
    @rule(worker=st.integers(0, WORKERS - 1), error=st.sampled_from([None, OSError("The GPU failed")]))
    def lose_a_worker(self, worker, error):
        next(self.jobs.pop(number := self.pick(worker)))  # it leaves files that are never booked
        with self.driving():
            self.coordinator.handle_lost_worker(number, error)

    @rule(edit=st.integers(0, 6), drop=st.booleans())
    def kill_edit_and_resume(self, edit, drop):
        if drop and (hanging := [trial for trial in self.record.trials[1:] if trial.state == "running"]):
            drop_trial(self.out, hanging[0].number)
        before, self.overrides = self.overrides, EDITS[self.kind][edit % len(EDITS[self.kind])]
        try:
            self.launch()
        except InputError as error:
            assert REFUSALS[self.kind] in str(error)
            self.overrides = before
            self.launch()

    def pick(self, worker):
        return sorted(self.jobs)[worker % len(self.jobs)]

    def handle_report(self, number, report):
        if isinstance(report, Trained):
            key = self.coordinator.running[number].training.key
            assert report.epoch == self.finished.get(key, 0) + 1, "an epoch was trained twice, or skipped"
            self.finished[key] = report.epoch
        if not self.coordinator.handle_report(number, report):
            del self.jobs[number]
        self.no_finished_epoch_is_lost()

    @invariant()
    def no_finished_epoch_is_lost(self):
        def may_go(trial):
            given_up = trial.state in ("failed", "dropped") and (
                trial.cause == "diverged" or self.record.manifest.verdicts
            )
            return given_up or trial.state == "pruned" or (trial.state, trial.kind) == ("complete", "search")

        for key, epoch in list(self.finished.items()):
            training = self.record.trainings[key]
            if training.epoch != epoch:
                assert all(may_go(trial) for trial in self.record.trials if trial.training == key)
                del self.finished[key]
            else:
                assert self.record.file(training.weights).exists()

    @invariant()
    def each_result_belongs_to_its_settings(self):
        manifest = self.record.manifest
        for trial in self.record.trials:
            assert {result.score for result in trial.results.values()} <= {score_of(manifest, trial.settings)}
            assert trial.params.items() <= trial.settings.dotted().items()
        for name in manifest.study.arms:
            for trial in kind_of(self.record).candidates()[name]:
                assert trial.settings.replace({"train.seed": 0}) == manifest.study.arm_settings(name)

    def teardown(self):
        """With sound workers the study finishes. One launch may stop at the failures that it inherits."""
        for _ in range(2):
            self.launch()
            self.fill_slots()
            while self.jobs:
                self.report([0, 1, 2])
                self.fill_slots()
        assert self.coordinator.done, self.stopped
        assert kind_of(self.record).current_verdict().comparisons is not None
        assert search.status(self.out)["answer"]
        self.each_result_belongs_to_its_settings()
        shutil.rmtree(self.out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", STUDIES)
def test_no_order_of_events_loses_doubles_or_mixes_up_work(toys, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    changes = {"search.trials": 4, "confirm.finalists": 1, "confirm.seeds": 2, "evaluation.shots": [1]}
    study = write_study(tmp_path / "s.yaml", toys, changes, targets={"near": str(toys.near)}, **STUDIES[kind])
    examples = int(os.environ.get("TEST_EXAMPLES", 8))
    quick = settings(
        max_examples=examples, stateful_step_count=20, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    run_state_machine_as_test(lambda: Search(kind, study), settings=quick)

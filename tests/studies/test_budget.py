"""`search.budget`, on a simulated clock: several workers whose epochs and evaluations take known times."""

import heapq
import math
import os
import re
import time
from contextlib import suppress

import pytest

import search
from cdcls.errors import StudyFailed
from search.launch import cost, driver
from search.launch.speed import Speed
from search.record import Record
from search.report.progress import Progress
from search.schedule.forecast import remaining_jobs
from tests.stand_in import work
from tests.toys import cli, run_here, write_study

SECONDS = {"trained": 20, "scored": 4, "evaluated": 10}
STUDY = {"trial.train.epochs": 4, "search.trials": 1000, "confirm.finalists": 2, "confirm.seeds": 2}
SPACE = {"domains.orth_weight": {"low": 0.1, "high": 1000, "log": True}}


class Killed(BaseException):
    pass


class Simulation:
    """Takes the place of the runner. A worker reports when its simulated time has passed."""

    def __init__(self, monkeypatch):
        self.now, self.workers, self.kill_at, self.estimates = time.time(), 2, None, []
        self.slowness, self.set_back = lambda job: 1, 0
        monkeypatch.setattr(time, "time", lambda: self.now - self.set_back)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        monkeypatch.setattr(driver, "run_inline", self.run)
        monkeypatch.setattr(cost, "measure_speed", lambda *_: ("simulated", Speed(48 / 20, 59 / 10, 0)))

    def run(self, coordinator, share, stop):
        coordinator.workers, events = self.workers, []
        progress = Progress(coordinator)

        def wait_for_report(job, reports):
            report = next(reports)
            pixels = (job.settings.backbone.image_size / 16) ** 2
            report.seconds = SECONDS[report.event] * pixels * self.slowness(job)
            heapq.heappush(events, (self.now + report.seconds, job.attempt, job, report, reports))

        while not coordinator.done:
            while len(coordinator.running) < self.workers and (job := coordinator.next_job()):
                weight = job.settings.domains.orth_weight
                score = 60 + weight**0.1 + job.settings.train.seed * round(weight) % 3
                coordinator.watchdog.start(job.trial)
                wait_for_report(job, work(job, coordinator.manifest, score))
            events = [event for event in events if coordinator.running.get(event[2].trial) is event[2]]
            heapq.heapify(events)
            if events and events[0][0] > self.now + 30:
                self.now += 10
                coordinator.end_unwanted_trials()
            elif events:
                self.now, _, job, report, reports = heapq.heappop(events)
                if self.kill_at and self.now > self.kill_at:
                    coordinator.record.save_manifest = coordinator.record.save_trial = lambda *_: None
                    raise Killed
                if coordinator.handle_report(job.trial, report):
                    wait_for_report(job, reports)
                coordinator.end_unwanted_trials()
                if not coordinator.budget:
                    self.estimates.append((self.now, progress._estimate_time_left()))
            elif not coordinator.done:
                raise StudyFailed("nothing runs, and the study is not done")


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


@pytest.fixture
def study(toys, tmp_path):
    return write_study(tmp_path / "study.yaml", toys, STUDY, space=SPACE)


def searched(record):
    return [trial for trial in record.trials if trial.kind == "search"]


def assert_on_time(record, budget):
    assert 0.7 * budget <= sum(launch.seconds for launch in record.manifest.launches) <= 1.1 * budget
    status = search.status(record.folder)
    assert status["state"] == "finished" and status["comparisons"] and status["best_model"]["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "budget"), [(1, 1500), (8, 450)])
def test_it_ends_with_a_verdict_on_time(simulation, study, tmp_path, workers, budget):
    simulation.workers = workers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "refuse_short_budget", lambda *_: None)  # it would count one worker
        record = run_here(study, tmp_path / "out", f"search.budget={budget}")
    assert_on_time(record, budget)
    assert len(searched(record)) > 2 and record.manifest.cuts.search_ended


@pytest.mark.slow
def test_it_survives_a_kill_and_fewer_workers_and_a_higher_budget_extends_it(simulation, study, tmp_path):
    simulation.workers, simulation.kill_at = 3, simulation.now + 300
    with suppress(Killed):
        run_here(study, out := tmp_path / "out", "search.budget=20m")
    assert Record.open(out).manifest.launches[0].ended is None
    simulation.workers, simulation.kill_at, simulation.now = 1, None, simulation.now + 86_400
    assert_on_time(first := run_here(study, out, "search.budget=20m"), 1200)

    again = run_here(study, out, "search.budget=20m")
    assert (len(again.trials), len(again.manifest.verdicts)) == (len(first.trials), 1)
    assert_on_time(extended := run_here(study, out, "search.budget=35m"), 2100)
    assert len(searched(extended)) > len(searched(first))


@pytest.mark.slow
def test_what_no_longer_fits_is_cut_and_said(simulation, study, tmp_path):
    """The search was planned for four workers, and goes on with one."""
    changes = ["search.budget=1000", "confirm.max_seeds=6", "search.proxy={backbone.image_size: 8}"]
    simulation.slowness = lambda job: 2 if job.settings.backbone.image_size == 8 else 1  # for half as many trials
    simulation.workers, simulation.kill_at = 4, simulation.now + 700
    with suppress(Killed):
        run_here(study, tmp_path / "out", *changes)
    simulation.workers, simulation.kill_at = 1, None
    assert_on_time(record := run_here(study, tmp_path / "out", *changes), 1000)
    assert record.manifest.cuts.finalists == 1 and any(trial.cause == "out of budget" for trial in record.trials)
    assert any("only 1 finalist of 2" in text for text in search.status(record.folder)["cautions"])


def is_searched(job):
    return job.settings.domains.orth_weight != 100


@pytest.mark.parametrize(
    ("workers", "slowness"),
    [
        pytest.param(1, lambda job: 4 if is_searched(job) else 1, id="slow"),
        pytest.param(2, lambda job: 1 + round(job.settings.domains.orth_weight * 1000) % 7, id="uneven"),
        pytest.param(1, lambda job: math.inf if job.trial == 0 else 1, id="the first control hangs"),
        pytest.param(2, lambda job: math.inf if job.trial == 3 else 1, id="the first searched trial hangs"),
        pytest.param(1, lambda job: math.inf if is_searched(job) else 1, id="all searched trials hang"),
    ],
)
def test_it_ends_on_time_with_the_best_model_so_far(simulation, study, tmp_path, workers, slowness):
    simulation.workers, simulation.slowness, start = workers, slowness, simulation.now
    status = search.status(run_here(study, tmp_path / "out", "search.budget=1200").folder)
    complete = [trial for trial in status["trials"] if trial["state"] == "complete"]
    assert simulation.now - start <= 1.05 * 1200 and status["state"] == "finished"
    assert status["best"] == max(complete, key=lambda trial: trial["score"])["number"] and status["best_model"]["low"]


def test_no_seed_is_queued_of_a_trial_that_was_timed_as_too_slow(simulation, study, tmp_path, caplog):
    simulation.workers, simulation.slowness = 1, lambda job: 4 if is_searched(job) else 1
    record = run_here(study, tmp_path / "out", "search.budget=1400", "confirm.seeds=3", "search.trials=14")
    assert all(trial.state == "complete" for trial in record.trials) and record.manifest.cuts.seeds == 1
    bought = re.findall(r"buys about (\d+) of the 14 trials", caplog.text)
    assert int(bought[-1]) == len(searched(record)) == 1


def test_setting_the_clock_back_does_not_extend_it(simulation, study, tmp_path):
    def slowness(job):
        simulation.set_back = 3600 * (job.trial > 3)
        return 1

    simulation.slowness, start = slowness, simulation.now
    assert_on_time(run_here(study, tmp_path / "out", "search.budget=900"), 900)
    assert simulation.now - start <= 1.05 * 900


@pytest.mark.slow
def test_it_ends_early_when_its_trials_run_out(simulation, study, tmp_path):
    record = run_here(study, tmp_path / "out", "search.budget=8h", "search.trials=3")
    assert len(searched(record)) == 3 and not search.status(record.folder)["budget_cuts"]


@pytest.mark.slow
def test_a_budget_that_is_too_short_is_refused_with_one_that_will_do(simulation, study, tmp_path):
    command = ["search", study, "--out", tmp_path / "out", "--set", "resources.max_concurrent=1"]
    refusal = cli(*command, "--budget", "2m", status=2).err
    assert not (tmp_path / "out").exists()
    simulation.workers, minutes = 1, int(refusal.partition("--budget ")[2].partition("m")[0])
    assert_on_time(run_here(study, tmp_path / "out", f"search.budget={minutes}m"), 60 * minutes)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 4])
def test_the_time_left_is_within_30_percent_or_not_given(simulation, study, tmp_path, workers):
    simulation.workers, start = workers, simulation.now
    run_here(study, tmp_path / "out", "search.trials=24")
    total = simulation.now - start
    assert simulation.estimates[0][1] is None
    assert all(left is not None for when, left in simulation.estimates if when > start + 0.6 * total)
    for when, left in simulation.estimates:
        if left is not None and when < simulation.now - 0.1 * total:
            assert left == pytest.approx(simulation.now + 15 - when, rel=0.3)


@pytest.mark.parametrize("finalists", [0, 1])
def test_a_budget_needs_room_for_only_one_of_the_first_points(simulation, study, tmp_path, finalists):
    simulation.workers, first = 1, [{"domains.orth_weight": weight} for weight in range(1, 21)]
    changes = [f"search.first={first}", f"confirm.finalists={finalists}", "resources.max_concurrent=1"]
    assert_on_time(record := run_here(study, tmp_path / "out", "search.budget=20m", *changes), 1200)
    assert 0 < sum(trial.state == "complete" for trial in searched(record)) < len(first)


def test_time_is_kept_to_confirm_the_points_that_were_asked_for(toys, tmp_path):
    changes = {"search.trials": 0, "search.first": [{"cls.block": 2}, {"cls.block": 3}]}
    study = write_study(tmp_path / "s.yaml", toys, changes, space={"cls.block": [2, 3]})
    record = run_here(study, tmp_path / "out", "confirm.finalists=2", reports=0)
    with_one, with_two = (
        sum(job.stage == "confirmation" for job in remaining_jobs(record, finalists=finalists)) for finalists in (1, 2)
    )
    assert with_two - with_one == 3


def test_added_seeds_fill_the_workers(simulation, toys, tmp_path):
    simulation.workers, arms = 6, {"a": {}, "b": {"domains.orth_weight": 101}}
    record = run_here(write_study(tmp_path / "s.yaml", toys, arms=arms, seeds=2, max_seeds=8), tmp_path / "out")
    added = [trial.created for trial in record.trials[4:]]
    assert len(added) == 12 and len(set(added)) == 2


def test_a_study_is_priced_without_its_gpus_and_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_DATA", str(tmp_path))
    paper = ["search", "paper", "--out", tmp_path / "out", "--dry-run"]
    one, eight = (cli(*paper, "--gpus", count, "--gpu-speed", 1000, "--json").json() for count in (1, 8))
    confirmation = one["stages"]["confirmation"]
    assert confirmation["trainings"] == 10 and confirmation["image_passes"] == 10 * (100 * 38_400 + 53_159)
    assert confirmation["seconds"] == pytest.approx(10 * 100 * 38.4, rel=0.02)
    assert one["least"]["seconds"] / 8 < eight["least"]["seconds"] < one["least"]["seconds"] / 4
    assert "Times assume an H200" in cli(*paper, "--gpus", 8).out
    rented = cli(*paper, "--gpus", 8, "--gpu", "nvidia a10g", "--json").json()
    assert (
        rented["speed"]["trained"] == pytest.approx(7263 * 600 / 4800) and "specifications" in rented["speed"]["device"]
    )
    assert rented["gpu_hours"]["least"] == pytest.approx(8 * rented["least"]["seconds"] / 3600)
    assert rented["disk"]["cache"] == 3 * (38_400 * 336**2 + 106_319 * 224**2)
    assert "Choose from B200" in cli(*paper, "--gpus", 8, "--gpu", "Z9", status=2).err

    refusal = cli(*paper, status=2).err
    assert refusal.count("does not exist. Get it from") == 5 and "Data_Entry_2017.csv" in refusal
    assert "only estimate a study's time" in cli(*paper[:-1], "--gpus", 8, status=2).err

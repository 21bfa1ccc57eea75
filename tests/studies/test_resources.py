from functools import partial

import pytest

from search.launch.speed import Speed
from search.runner.local import local_resources
from search.runner.resources import ResourceBundle, choose_share, slots
from search.schedule.forecast import Job, duration, typical_trial
from search.study import Resources
from tests.simulated import simulated_search


@pytest.mark.parametrize(
    ("resources", "nodes", "share", "at_a_time"),
    [
        ({}, [(2, 0)], (1, 0), 2),
        ({}, [(64, 0)], (8, 0), 8),
        ({}, [(4, 0), (64, 8)], (8, 1), 8),
        ({"gpus": 0.4}, [(16, 2)], (4, 0.4), 4),
        ({"gpus": 0.25}, [(2, 1)], (0.5, 0.25), 4),
        ({"gpus": 0, "cpus": 3}, [(8, 1), (2, 0)], (3, 0), 2),
    ],
)
def test_shares(resources, nodes, share, at_a_time):
    sizes = [ResourceBundle(*node) for node in nodes]
    assert choose_share(Resources(**resources), sizes) == share
    assert sum(slots(size, ResourceBundle(*share)) for size in sizes) == at_a_time


def test_slurms_allocation_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert local_resources().cpus == 1


@pytest.mark.parametrize(
    ("gpus", "at_a_time", "seconds"),
    [(0, 2, 80), (1, 1, 160), (1, 8, 20), (0.5, 1, 160), (0.5, 2, 140), (0.3, 3, 400 / 3)],
)
def test_trials_that_share_a_gpu_share_its_speed(gpus, at_a_time, seconds, monkeypatch):
    monkeypatch.setattr("search.launch.speed._SECONDS_A_REPORT", 0)
    monkeypatch.setattr("search.launch.speed.image_passes", lambda manifest, job: (800, 600))
    manifest = simulated_search(0, 0).manifest
    trial = typical_trial(manifest).model_copy(update={"tune": {"adapt.penalty": [1]}})
    speed = Speed(trained=10, embedded=30, checkpoint=2, tuning=7, rung_tuning=1)
    price = partial(speed.price, manifest, ResourceBundle(1, gpus), at_a_time)
    assert duration([Job(trial, count=24, epochs=20, rungs=6, scorings=2)], price, at_a_time) == pytest.approx(seconds)

"""Seeds go where the noise is."""

import shutil

import pytest
import torch
from PIL import Image

from search.exporting import export_of
from search.launch import driver
from search.launch.request import requested_study
from search.record import Comparison, Verdict
from search.results.answer import answer
from search.results.outlook import outlook
from search.schedule import design, ranking
from search.study import load_study
from tests.toys import launch_here, run_here, write_dataset, write_study

LUCKY = {"cls.init_std": 2}  # a large random token moves the toys' scores
STUNTED = {"features.parts": ["std"], "features.blocks": [1]}


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("plenty") / "target", per_class=60, seed=2)


def counts(record):
    return {name: len(seeds) for name, seeds in ranking.contestants(record).items()}


def test_only_the_lucky_arm_gets_seeds_whatever_the_test_images(toys, plenty, tmp_path):
    arms = {"stock": {"cls.init": "pretrained"}, "lucky": LUCKY, "steady": {"cls.init_std": 1e-6}}
    target = shutil.copytree(plenty, tmp_path / "target")
    changes = {"trial.train.epochs": 0, "max_seeds": 5}
    study = write_study(tmp_path / "s.yaml", toys, changes, arms=arms, targets={"near": str(target)})
    record = run_here(study, tmp_path / "first")
    assert counts(record) == {"stock": 1, "lucky": 5, "steady": 3} and len(record.head.verdicts) == 1
    assert "3 to 5 seeds an arm" in answer(record)[0]
    assert len(run_here(study, tmp_path / "first").trials) == 9

    pool = launch_here(study, tmp_path / "probe")[1].pools("test")["near"]
    for row in pool.rows:
        Image.effect_noise((20, 20), 80).save(pool.dataset.paths[row])
    assert counts(run_here(study, tmp_path / "second")) == counts(record)


def test_a_finalist_that_is_clearly_behind_gets_no_more_seeds(toys, plenty, tmp_path):
    first = [{"cls.init_std": 1e-3, "features.parts": ["cls", "mean"]}, {"cls.init_std": 1e-3} | STUNTED]
    first.append({"cls.init_std": 2e-3, "features.parts": ["cls", "mean"]})
    space = {"cls.init_std": [1e-3], "features.parts": [["cls"]], "features.blocks": ["last"]}
    changes = {"trial.train.epochs": 0, "search.trials": 0, "search.first": first, "confirm.finalists": 3}
    study = write_study(tmp_path / "s.yaml", toys, changes, space=space, targets={"near": str(plenty)})
    out = tmp_path / "out"
    record = run_here(study, out)
    leader = record.trials[ranking.best_trial(record).of]
    assert leader.number in (3, 5)

    coordinator, _ = launch_here(study, out, "confirm.max_seeds=4")
    coordinator._add(design.confirmations(coordinator.head, leader, 4)[-1])  # as if a control had asked for it
    record = run_here(study, out, "confirm.max_seeds=4", "confirm.seeds=2")
    assert [counts(record)[f"trial-{number}"] for number in (3, 4, 5)] == [4, 3, 4]


def test_a_searched_token_is_kept_in_confirmation_and_not_lent_to_an_ablation(toys, tmp_path):
    changes = {"trial.train.epochs": 1, "trial.cls.seed": 5, "search.trials": 1, "confirm.finalists": 1}
    study = write_study(tmp_path / "s.yaml", toys, changes | {"confirm.seeds": 2}, space={"cls.block": [2]})
    record = run_here(study, tmp_path / "out")
    for trial, same in ((record.trials[3], True), (record.trials[1], False)):
        one, other = (export_of(record, seed).backbone.tensors["cls_token"] for seed in ranking.seeds_of(record, trial))
        assert torch.equal(one, other) == same
    assert load_study("components", basis=record.head.study).trial.cls.seed is None
    assert load_study(str(study), ["space.cls.seed={low: 0, high: 99}"]).space["cls.seed"].high == 99


def test_a_dry_run_gives_the_least_and_the_most(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, arms={"a": {}, "b": {"cls.block": 2}}, max_seeds=9)
    plan = driver.dry_run(requested_study(str(study), tmp_path / "out"), tmp_path / "out")
    assert (plan["least"]["trainings"], plan["most"]["trainings"]) == (6, 18)


@pytest.mark.parametrize(
    ("difference", "images", "seeds", "advice"),
    [
        (2.8, 0.5, 3, "about 36 seeds would"),  # 3 seeds × 9 ÷ (1 − 0.25)
        (2.8, 2.9, 0, "about 9 times the test images would"),
        (2.8, 2, 2.2, "about 9 times the test images, and 27 seeds, would"),
        (0.01, 1, 1, "over 100 times"),
    ],
)
def test_an_open_verdict_says_what_is_ruled_out_and_what_would_settle_it(difference, images, seeds, advice):
    sides = {"name": "a", "against": "b", "target": None, "verdict": "", "level": 0.95, "episode_ci95": 0}
    comparison = Comparison(**sides, difference=difference, low=-4, high=9, images_error=images, seeds_error=seeds)
    verdict = Verdict(basis="", time=0, winner="a", groups={"a": [0, 1, 2], "b": [3]}, pairs=[])
    assert "a gain above 9.00 and a loss above 4.00" in outlook(comparison, verdict)
    assert advice in outlook(comparison, verdict)

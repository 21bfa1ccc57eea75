"""Seeds go where the noise is."""

import shutil

import pytest
import torch
from PIL import Image

from search.exporting import export_of
from search.kinds import kind_of
from search.launch import driver
from search.launch.requested_study import requested_study
from search.record import Comparison
from search.results.explanations import outlook
from search.study import load_study
from tests.stand_in import scoring
from tests.toys import launch_here, run_here, write_dataset, write_study

LUCKY = {"cls.init_std": 2}  # a large random token moves the toys' scores


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("plenty") / "target", per_class=60, seed=2)


def counts(record):
    return {name: len(seeds) for name, seeds in kind_of(record).candidates().items()}


@pytest.mark.slow
def test_only_the_lucky_arm_gets_seeds_whatever_the_test_images(toys, plenty, tmp_path):
    arms = {"stock": {"cls.init": "pretrained"}, "lucky": LUCKY, "steady": {"cls.init_std": 1e-6}}
    target = shutil.copytree(plenty, tmp_path / "target")
    changes = {"trial.train.epochs": 0, "max_seeds": 4}
    study = write_study(tmp_path / "s.yaml", toys, changes, arms=arms, targets={"near": str(target)})
    record = run_here(study, tmp_path / "first")
    assert counts(record) == {"stock": 1, "lucky": 4, "steady": 3} and len(record.manifest.verdicts) == 1
    assert len(run_here(study, tmp_path / "first").trials) == 8

    pool = launch_here(study, tmp_path / "probe")[1].pools("test")["near"]
    for row in pool.rows:
        Image.effect_noise((20, 20), 80).save(pool.dataset.paths[row])
    assert counts(run_here(study, tmp_path / "second")) == counts(record)


@pytest.mark.slow
def test_finalists_race_while_a_controls_luck_keeps_the_comparison_open(toys, tmp_path):
    def score(job):
        """By block: the controls, the leader, its close rival, and one that is far behind."""
        settings = job.settings
        if settings.cls.init == "pretrained":
            return 5
        luck = [6, -6, 0, 3, -3][settings.train.seed % 5]
        return {1: 68, 2: 70, 3: 69}[settings.cls.block] - luck * (-1) ** settings.cls.block - 50 * settings.cls.redraw

    first = [{"cls.block": 2}, {"cls.block": 3}, {"cls.block": 2, "cls.redraw": True}]
    changes = {"search.trials": 0, "search.first": first, "search.early_stopping": "none"}
    space, confirm = {"cls.block": [2], "cls.redraw": [True]}, {"finalists": 3, "seeds": 3, "max_seeds": 5}
    with scoring(score):
        record = run_here(
            write_study(tmp_path / "s.yaml", toys, changes, space=space, confirm=confirm), tmp_path / "out"
        )
    assert counts(record) == {"baseline": 3, "paper": 5, "untrained": 1, "trial-3": 5, "trial-4": 5, "trial-5": 3}
    assert kind_of(record).best_seeds()[0].of == 3 and len(record.manifest.verdicts) == 1


@pytest.mark.slow
def test_a_searched_token_is_kept_in_confirmation_and_not_lent_to_an_ablation(toys, tmp_path):
    changes = {"trial.train.epochs": 1, "trial.cls.seed": 5, "search.trials": 1, "confirm.finalists": 1}
    study = write_study(tmp_path / "s.yaml", toys, changes | {"confirm.seeds": 2}, space={"cls.block": [2]})
    record = run_here(study, tmp_path / "out")
    for trial, same in ((record.trials[3], True), (record.trials[1], False)):
        one, other = (
            export_of(record, seed).backbone.tensors["cls_token"] for seed in kind_of(record).candidates()[trial.name]
        )
        assert torch.equal(one, other) == same
    assert load_study("components", basis=record.manifest.study).trial.cls.seed is None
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
    assert "a gain of more than 9.00 points and a loss of more than 4.00" in outlook(comparison, seeds=3)
    assert advice in outlook(comparison, seeds=3)

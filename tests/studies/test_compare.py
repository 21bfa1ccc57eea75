import pytest

import search
from cdcls.data import DataSpec, open_dataset
from cdcls.data.gate import marks_of
from cdcls.model import Export
from tests.toys import cli, run_here, write_study


@pytest.fixture(scope="module")
def study(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("compared")
    wide = {"features.blocks": "all", "features.parts": ["cls", "mean", "std"], "adapt.method": "ridge"}
    arms = {
        "stock": {"train.epochs": 0, "cls.init": "pretrained"},
        "trained": {"train.epochs": 1, "train.backbone_lr_scale": 0.01, "cls.init_std": 0.1} | wide,
    }
    return run_here(write_study(root / "study.yaml", toys, arms=arms, seeds=2, max_seeds=9), root / "out").folder


def test_a_study_against_its_backbone_gives_the_studys_own_comparison(toys, study):
    """The study reached it from stored outcomes, on the same test images, episodes and seeds."""
    ours = cli("compare", toys.backbone, study, "--json").json()
    assert ours["b"]["seeds"] == 2 and ours["comparisons"][0]["seeds_error"] > 0 and ours["cautions"] == []
    for one, other in zip(ours["comparisons"], search.status(study)["comparisons"], strict=True):
        assert one.keys() == other.keys()
        for key in ("target", "difference", "images_error", "seeds_error", "episode_ci95"):
            assert one[key] == pytest.approx(other[key])
    assert ours["b"]["accuracy"] - ours["a"]["accuracy"] == pytest.approx(ours["comparisons"][0]["difference"])


def test_images_that_either_has_met_are_left_out(toys, study, tmp_path):
    a, b = search.export(study, tmp_path / "a"), tmp_path / "b"
    assert "Give --data" in cli("compare", a, toys.backbone, status=2).err
    same = cli("compare", a, a, "--data", toys.near, "--json").json()
    assert same["images"] == same["left_out"] == {"near": 35}
    assert {(each["difference"], each["low"], each["high"]) for each in same["comparisons"]} == {(0, 0, 0)}

    other, near = Export.open(a), open_dataset(DataSpec(path=str(toys.near)))
    other.splits.met = marks_of(near, other.splits.test_rows[near.fingerprint])
    other.save(b)
    assert "has met 70 of the 70 images" in cli("compare", a, b, "--data", toys.near, status=2).err
    assert cli("compare", a, b, "--data", toys.near, "--part", "all", "--json").json()["images"] == {"near": 70}

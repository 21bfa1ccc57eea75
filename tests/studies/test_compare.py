import pytest

import search
from cdcls.model import Export
from search.schedule import ranking
from tests.toys import cli


def test_a_study_against_its_backbone_gives_the_studys_own_verdict(toys, searched):
    """The study reached it from stored outcomes, on the same test images, episodes and seeds."""
    ours = cli("compare", toys.backbone, searched.folder, "--json").json()
    theirs = [each for each in search.status(searched.folder)["comparisons"] if each["against"] == "untrained"]
    assert ours["b"]["seeds"] == 2 and ours["cautions"] == []
    for one, other in zip(ours["comparisons"], theirs, strict=True):
        assert one == pytest.approx(other | {"name": str(searched.folder), "against": str(toys.backbone)})
    assert ours["b"]["accuracy"] - ours["a"]["accuracy"] == pytest.approx(theirs[0]["difference"])


def test_images_that_chose_either_are_left_out_or_named(toys, searched, tmp_path):
    a, b = search.export(searched.folder, tmp_path / "a"), tmp_path / "b"
    assert "Give --data" in cli("compare", a, toys.backbone, status=2).err
    same = cli("compare", a, a, "--data", toys.near, "--data", toys.source, "--json").json()
    assert same["images"] == {"near": 35, "source": 48}
    assert {(each["difference"], each["low"], each["high"]) for each in same["comparisons"]} == {(0, 0, 0)}

    swapped = Export.open(a)
    swapped.splits["near"]["select"] = swapped.splits["near"]["test"]
    swapped.save(b)
    text = cli("compare", a, b, "--data", toys.near).out
    assert all(f"35 images helped to choose {side}," in text for side in (a, b))
    assert ("has one seed" in text) == bool(ranking.best_trial(searched).settings.train.epochs)

"""An image that trained or chose a model does not test it, or else the result says so.

Images are told apart here by their files' bytes, and not by the digests that the record keeps.
"""

import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import search
from cdcls.data import open_dataset
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record, ranking
from search.record.arrays import read_arrays
from search.record.folder import target_path
from tests.toys import cli, run_here, without_ray, write_dataset, write_study

SMALL = {"trial.train.epochs": 1, "search.trials": 1, "evaluation.episodes": 10}
SPACE = {"cls.block": [2]}
ARMS = {"a": {}, "b": {"adapt.method": "ridge"}}


@pytest.fixture(autouse=True)
def _no_ray():
    with without_ray():
        yield


@pytest.fixture(scope="module")
def toys(toys, tmp_path_factory):
    """With a source that is large enough to be a target too."""
    return SimpleNamespace(
        **vars(toys) | {"source": write_dataset(tmp_path_factory.mktemp("large") / "source", seed=9)}
    )


@pytest.fixture(scope="module")
def first(toys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    study = write_study(folder / "study.yaml", toys, SMALL, space=SPACE, targets={"near": str(toys.near)})
    record = run_here(study, folder / "out")
    search.export(record.folder, folder / "export", trial=record.trials[-1].number)
    return record


def images_of(record, part):
    found = set()
    for name, spec in record.manifest.study.targets.items():
        paths = open_dataset(spec).paths
        rows = read_arrays(target_path(record.folder, record.manifest, name)).get(part, [])
        found |= {Path(paths[row]).read_bytes() for row in rows}
    return found


def images_in(folder):
    return {path.read_bytes() for path in Path(folder).glob("*/*")}


def renamed_copy(dataset, folder, rng):
    """The same images in another order, and so with another split."""
    for path in sorted(Path(dataset).glob("*/*")):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name / f"{rng.getrandbits(40):x}.png")
    return folder


def model_study(path, model, targets, seed=0, **whole):
    evaluation = {"way": 3, "shots": [1, 2], "queries": 3, "episodes": 10, "seed": seed}
    study = {"model": str(model), "targets": targets, "evaluation": evaluation, "resources": {"gpus": 0, "cpus": 1}}
    path.write_text(yaml.safe_dump(study | (whole or {"arms": ARMS, "seeds": 1})))
    return path


def cautioned_test_images(record):
    text = " ".join(search.status(record.folder)["cautions"])
    return sum(map(int, re.findall(r"(\d+) test image", text)))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["from", "named ablation", "trial", "model", "backbone", "best.yaml"])
def test_another_seed_does_not_turn_selection_images_into_test_images(toys, first, tmp_path, way):
    export, last, targets = first.folder.parent / "export", first.trials[-1], {"near": str(toys.near)}
    if way == "best.yaml":
        write_best(first, last, tmp_path)
    on_export = {**SMALL, "trial.backbone.name": str(export), "trial.train.epochs": 0}
    command = {
        "from": ["ablate", "--from", first.folder, "--trial", last.number, "--set", "seeds=1"],
        "named ablation": [
            "ablate",
            write_study(tmp_path / "a.yaml", toys, arms=ARMS, seeds=1),
            "--from",
            first.folder,
        ],
        "trial": ["train", first.folder, "--trial", last.number, "--test"],
        "model": ["ablate", model_study(tmp_path / "m.yaml", export, targets)],
        "backbone": ["train", write_study(tmp_path / "b.yaml", toys, on_export, targets=targets), "--test"],
        "best.yaml": ["train", tmp_path / "best.yaml", "--test"],
    }[way]
    ended = cli(*command, "--set", "evaluation.seed=1", "--out", tmp_path / "out")
    record = Record.open(tmp_path / "out")
    assert images_of(record, "test") == images_of(first, "test") and cautioned_test_images(record) == 0
    assert "from the test images to the selection images" in ended.err

    best = kind_of(record).best_trial()  # the worker tested on those images too
    search.export(record.folder, tmp_path / "again")
    evaluated = cli("evaluate", tmp_path / "again", "--data", toys.near, "--json").json()
    assert evaluated["cautions"] == [] and evaluated["accuracy"] == pytest.approx(best.results["test"].score)


def test_a_target_that_cannot_be_split_says_how_many_images_chose_the_model(toys, first, tmp_path):
    renamed = renamed_copy(toys.near, tmp_path / "renamed", random.Random(0))
    targets = {"all": {"path": str(renamed), "role": "test"}}
    record = run_here(model_study(tmp_path / "m.yaml", first.folder.parent / "export", targets), tmp_path / "out")
    assert cautioned_test_images(record) == len(images_of(first, "select")) > 0


def test_a_target_that_holds_the_sources_images_gets_a_caution(toys, first, tmp_path):
    renamed = renamed_copy(toys.source, tmp_path / "renamed", random.Random(0))
    record = run_here(
        write_study(tmp_path / "s.yaml", toys, SMALL, space=SPACE, targets={"t": str(renamed)}), tmp_path / "o"
    )
    assert cautioned_test_images(record) == len(images_of(record, "test")) > 0
    (caution,) = cli("evaluate", first.folder.parent / "export", "--data", renamed, "--json").json()["cautions"]
    assert f"{len(images_in(renamed))} images helped to choose or train this model" in caution


@pytest.mark.slow
def test_a_study_keeps_its_split_when_its_origin_is_gone(first, tmp_path):
    origin, out = shutil.copytree(first.folder, tmp_path / "origin"), tmp_path / "out"
    cli("train", origin, "--trial", first.trials[-1].number, "--set", "evaluation.seed=1", "--out", out)
    write_best(first := Record.open(origin), first.trials[-1], tmp_path)
    expected = images_of(first, "test")
    shutil.rmtree(origin)
    for folder in (out, tmp_path / "copy"):
        assert cli("train", out, "--test", "--out", folder, "--json").json()["cautions"] == []
        assert images_of(Record.open(folder), "test") == expected
    (caution,) = cli("train", tmp_path / "best.yaml", "--out", tmp_path / "orphan", "--json").json()["cautions"]
    assert "was not found, so the images that chose these settings" in caution

    (out / "images.npz").unlink()
    assert "images.npz is missing" in cli("train", out, "--out", out, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_chain_of_studies_tests_on_a_spent_image_without_saying_so(toys, first, tmp_path, seed):
    rng, parent = random.Random(seed), first
    spent = images_of(first, "select") | images_in(toys.source)
    grown = write_dataset(tmp_path / "grown", seed=50 + seed)  # new images beside old ones
    shutil.copytree(renamed_copy(toys.near, tmp_path / "old", rng), grown, dirs_exist_ok=True)

    for step in range(4):
        out, data = tmp_path / f"study{step}", rng.choice([toys.near, toys.source, grown])
        if rng.random() < 0.5:
            data = renamed_copy(data, tmp_path / f"data{step}", rng)
        role = rng.choice(["split", "split", "test"])
        targets = {"near": {"path": str(data), "role": role}}
        if role == "test":
            targets["far"] = {"path": str(toys.far), "role": "select"}
        number = ranking.ranked(parent.trials)[0].number
        way = rng.choice(["model", "from", "trial"])
        if way == "model":
            number = max(parent.trials, key=lambda trial: trial.settings.train.epochs).number
            search.export(parent.folder, export := tmp_path / f"export{step}", trial=number)
            searched = {"space": {"adapt.method": ["ridge"]}, "search": {"trials": 1}, "confirm": {"finalists": 0}}
            command = ["search", model_study(tmp_path / f"{step}.yaml", export, targets, **searched)]
        elif way == "from":
            arms = write_study(tmp_path / f"{step}.yaml", toys, SMALL, arms=ARMS, seeds=1, trial=None)
            command = ["ablate", arms, "--from", parent.folder]
        else:
            command = ["train", parent.folder, "--trial", number, "--test"]
        changes = [
            f"evaluation.seed={rng.randrange(100)}",
            f"targets={yaml.safe_dump(targets, default_flow_style=True)}",
        ]
        cli(*command, "--reuse", first.folder, "--set", changes[0], "--set", changes[1], "--out", out)

        parent = Record.open(out)
        assert cautioned_test_images(parent) == len(images_of(parent, "test") & spent)
        spent |= images_of(parent, "select")

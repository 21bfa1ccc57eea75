"""A model is scored only on groups that it has not met.

Images are told apart here by their pixels, and objects by their files' names, not by what the record keeps.
"""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image

import search
from cdcls.data import DataSpec, open_dataset
from cdcls.fewshot.evaluate_model import admit
from cdcls.model.export import Splits
from cdcls.settings import EvaluationSettings
from cdcls.storage import digest
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record
from search.record.datasets import stored_data
from tests.shots import objects_of, write_noise
from tests.toys import cli, run_here, without_ray, write_dataset, write_study

SMALL = {"trial.train.epochs": 1, "search.trials": 1, "evaluation.episodes": 10}
EPISODES = ["--way", 3, "--shot", 2, "--queries", 3, "--episodes", 50, "--json"]
LOTS = r"^(\d+)"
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


def paths_of(record, part):
    source, targets = stored_data(record.folder, record.manifest)
    if part == "source":
        return source.paths if source else []
    pools = [target.pools[part] for target in targets.values() if part in target.pools]
    return [pool.dataset.paths[row] for pool in pools for row in pool.rows]


def pixels(paths):
    return {Image.open(path).tobytes() for path in paths}


def images_of(record, part):
    return pixels(paths_of(record, part))


def renamed_copy(dataset, folder, rng, suffix="bmp"):
    """The same images in another format and order, and so with another split."""
    for path in sorted(Path(dataset).glob("*/*")):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / path.parent.name / f"{rng.getrandbits(40):x}.{suffix}", quality=95)
    return folder


def model_study(path, model, targets, seed=0, **whole):
    evaluation = {"way": 3, "shots": [1, 2], "queries": 3, "episodes": 10, "seed": seed}
    study = {"model": str(model), "targets": targets, "evaluation": evaluation, "resources": {"gpus": 0, "cpus": 1}}
    path.write_text(yaml.safe_dump(study | (whole or {"arms": ARMS, "seeds": 1})))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("way", ["from", "named ablation", "trial", "model", "study", "backbone", "best.yaml"])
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
        "study": ["ablate", model_study(tmp_path / "s.yaml", first.folder, targets)],
        "backbone": ["train", write_study(tmp_path / "b.yaml", toys, on_export, targets=targets), "--test"],
        "best.yaml": ["train", tmp_path / "best.yaml", "--test"],
    }[way]
    ended = cli(*command, "--set", "evaluation.seed=1", "--out", tmp_path / "out")
    record = Record.open(tmp_path / "out")
    assert images_of(record, "test") == images_of(first, "test")
    assert "to the other side of the split" in ended.err

    best = kind_of(record).best_trial()  # the worker tested on those images too
    search.export(record.folder, tmp_path / "again")
    evaluated = cli("evaluate", tmp_path / "again", "--data", toys.near, "--json").json()
    assert evaluated["cautions"] == [] and evaluated["accuracy"] == pytest.approx(best.results["test"].score)


def test_a_target_that_only_tests_loses_what_chose_the_model(toys, first, tmp_path):
    targets = {"all": {"path": str(renamed_copy(toys.near, tmp_path / "renamed", random.Random(0))), "role": "test"}}
    record = run_here(model_study(tmp_path / "m.yaml", first.folder.parent / "export", targets), tmp_path / "out")
    assert images_of(record, "test") == images_of(first, "test")
    assert "Left out 35 images" in record.manifest.targets["all"].notes[-1]


def test_the_source_loses_what_a_target_has_and_two_targets_share_one_split(toys, tmp_path):
    source = shutil.copytree(toys.source, tmp_path / "source")
    shutil.copytree(renamed_copy(toys.near, tmp_path / "copy", random.Random(0)), source, dirs_exist_ok=True)
    targets = {"near": str(toys.near), "again": str(renamed_copy(toys.near, tmp_path / "again", random.Random(1)))}
    study = write_study(tmp_path / "s.yaml", toys, SMALL, space=SPACE, source=str(source), targets=targets)
    record = run_here(study, tmp_path / "out", reports=0)
    assert images_of(record, "source") == pixels(toys.source.glob("*/*"))
    assert len(images_of(record, "test")) == len(images_of(record, "select")) == 35
    assert not images_of(record, "test") & images_of(record, "select")
    refused = cli("search", study, "--set", f"source={tmp_path / 'copy'}", "--out", tmp_path / "other", status=2)
    assert "70 of its 70 images share a group with a target" in refused.err


@pytest.mark.parametrize(("format_name", "suffix"), [("cdcls", "bmp"), ("cdcls", "jpg"), ("timm", "bmp")])
def test_an_export_knows_its_images_when_they_are_converted_and_added_to(toys, first, tmp_path, format_name, suffix):
    model, data = tmp_path / "model", renamed_copy(toys.near, tmp_path / "data", random.Random(0), suffix)
    cli("export", first.folder, "--trial", 0, "--format", format_name, "--out", model)
    shutil.copy(min(toys.far.glob("*/*")), data / "class0")
    result = cli("evaluate", model, "--data", data, *EPISODES).json()
    assert (result["images"], result["left_out"], result["part"]) == (36, 35, "test")
    assert cli("evaluate", model, "--data", data, "--part", "all", *EPISODES).json()["images"] == 71
    assert "has met 60 of the 60 images" in cli("evaluate", model, "--data", toys.source, *EPISODES, status=2).err
    assert cli("evaluate", model, "--support", toys.source, "--data", data, "--json").json()["images"] == 36
    fitted = cli("fit", data, "--model", model, "--out", tmp_path / "classifier", "--json").json()
    assert np.sum(fitted["confusion"]) == 36 and fitted["images"] == 71
    for file in (*model.iterdir(), *(tmp_path / "classifier").iterdir()):
        assert not any(text.encode() in file.read_bytes() for text in (str(tmp_path.parent), "c0_000")), file


def test_a_classifier_is_tested_on_new_patients_of_the_test_split_and_names_none(toys, tmp_path, monkeypatch):
    photos, model = tmp_path / "photos", tmp_path / "model"
    write_noise(photos / "train", range(18), np.random.default_rng(0))
    write_noise(photos / "test", range(12, 30), np.random.default_rng(1))
    cli("fit", photos, "--group-pattern", LOTS, "--model", toys.backbone, "--out", model)
    evaluate = ["evaluate", model, "--data", photos, "--group-pattern", LOTS, "--json"]
    result = cli(*evaluate).json()
    assert (result["images"], result["left_out"], result["cautions"]) == (36, 18, [])
    assert "too few remain" in cli(*evaluate, "--split", "train", status=2).err

    stored = (model / "splits.json").read_text()
    assert (
        digest("0012") not in stored and sum(mark.startswith("group") for mark in json.loads(stored)["fitted_on"]) == 18
    )
    monkeypatch.setenv("CDCLS_CACHE", str(tmp_path / "of someone else"))
    elsewhere = cli(*evaluate).json()
    assert elsewhere["left_out"] < 18 and "another key" in elsewhere["cautions"][0]


@pytest.mark.parametrize("named", [True, False], ids=["patients", "copies"])
def test_support_and_queries_are_of_different_groups(tmp_path, named):
    data = write_noise(tmp_path / "data", range(15), np.random.default_rng(0), copies=not named)
    dataset = open_dataset(DataSpec(path=str(data), group_pattern=LOTS if named else None))
    evaluation, objects = EvaluationSettings(way=3, shots=2, queries=3, episodes=50), objects_of(dataset.paths)
    for changes, leaks in (({}, False), ({"disjoint_groups": False}, True)):
        episodes = admit(dataset, Splits()).pool(evaluation).episodes(evaluation.replace(changes), 2)
        assert (
            any(np.isin(objects[query], objects[support]).any() for support, query in zip(*episodes, strict=True))
            == leaks
        )


def test_a_study_keeps_its_images_whatever_is_read_later(toys, tmp_path):
    data = shutil.copytree(toys.near, tmp_path / "data")
    study = write_study(tmp_path / "s.yaml", toys, SMALL, space=SPACE, targets={"near": str(data)})
    before = images_of(run_here(study, tmp_path / "out", reports=2), "test")
    shutil.copy(min(toys.far.glob("*/*")), data / "class0" / "added.png")
    moved = data.rename(tmp_path / "moved")
    record = run_here(study, tmp_path / "out", f"targets.near={moved}")
    assert record.manifest.state == "finished" and images_of(record, "test") == before
    assert "keeps those that it began with" in record.manifest.targets["near"].notes[-1]
    min(moved.glob("class1/*")).unlink()
    assert "70 images" in cli("search", study, "--set", f"targets.near={moved}", "--out", record.folder, status=2).err


def test_an_axis_cannot_be_fixed_at_a_value_that_complete_trials_break(toys, tmp_path):
    searched = {"space": {"features.blocks": ["last", "all"], "adapt.method": ["ridge"]}, "confirm": {"finalists": 0}}
    study = model_study(tmp_path / "s.yaml", toys.backbone, {"near": str(toys.near)}, **searched)
    command = ["search", study, "--set", "search.sampler=grid", "--out", tmp_path / "out"]
    cli(*command)
    assert "features.blocks: searched → last" in cli(*command, "--set", "trial.features.blocks=last", status=2).err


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
@pytest.mark.parametrize(("seed", "named"), [(0, True), (1, False)], ids=["patients", "copies"])
def test_no_chain_of_commands_scores_above_chance_on_noise(toys, tmp_path, seed, named):
    """An object's images are alike, and its label is arbitrary. So only a leak can beat chance."""
    rng, options = random.Random(seed), ["--group-pattern", LOTS] if named else []

    def noise(name, start):
        objects = range(start, start + 48)
        write_noise(tmp_path / name, objects, np.random.default_rng(rng.getrandbits(30)), copies=not named)
        return {"path": str(tmp_path / name)} | ({"group_pattern": LOTS} if named else {})

    def assert_fair(record, spent):
        spent = spent | {*objects_of(paths_of(record, "source") + paths_of(record, "select"))}
        assert not spent & set(objects_of(paths_of(record, "test")))
        assert search.status(record.folder)["best_model"]["low"] < 100 / 3
        return spent

    targets = {"a": noise("a", 0), "b": noise("b", rng.choice([12, 24]))}
    study = write_study(tmp_path / "s.yaml", toys, SMALL, space=SPACE, source=noise("source", 42), targets=targets)
    parent = run_here(study, tmp_path / "first")
    spent = assert_fair(parent, set())

    model, later = tmp_path / "model", noise("later", 75) | {"role": rng.choice(["split", "test"])}
    cli("export", parent.folder, "--trial", 0, "--format", rng.choice(["cdcls", "timm"]), "--out", model)
    child = model_study(tmp_path / "m.yaml", model, {"later": later, "a": targets["a"]}, seed=rng.randrange(100))
    assert_fair(run_here(child, tmp_path / "second"), spent)

    data = ["--data", later["path"], *options]
    fitted = cli("fit", tmp_path / "b", *options, "--model", model, "--out", tmp_path / "classifier", "--json").json()
    evaluated = cli("evaluate", model, *data, *EPISODES).json()
    assert evaluated["images"] <= 3 * len(set(range(75, 123)) - spent)
    for result in (
        fitted,
        evaluated,
        cli("evaluate", tmp_path / "classifier", "--data", tmp_path / "a", *options, "--json").json(),
        cli("evaluate", toys.backbone, "--support", tmp_path / "source", *data, "--json").json(),
    ):
        assert result["low"] < 100 / 3
    compared = cli("compare", toys.backbone, model, *data, *EPISODES).json()
    assert compared["b"]["accuracy"] == pytest.approx(evaluated["accuracy"], abs=1)

"""Studies that use the targets' unlabelled images."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import cdcls
from cdcls.model import Export
from cdcls.model.pyfunc import _load_pyfunc
from search.record.datasets import stored_data
from search.results.answer import answer_text
from search.results.outcome import outcome_of
from search.results.tables import published
from search.schedule.forecast import before_the_start, remaining_jobs
from tests.toys import cli, run_here, without_ray, write_backbone, write_dataset, write_study

SMALL = ["trial.backbone.image_size=16", "trial.train.precision=fp32", "evaluation.episodes=40", "evaluation.shots=1"]
SHORT = ["trial.unlabelled.steps=2", "trial.train.epochs=2", "search.trials=1", "search.first=[]", "evaluation.way=3"]


def shipped(toys, target, out, *overrides):
    own = [f"targets.mine={target}", f"trial.backbone.name={toys.backbone}", "resources.gpus=0"]
    return run_here("unlabelled", out, *own, *SMALL, *SHORT, *overrides)


def exported(record, out, *options):
    cli("export", record.folder, "--out", out, *options)
    return out


@pytest.fixture(scope="module")
def alone(toys, tmp_path_factory):
    return shipped(toys, toys.near, tmp_path_factory.mktemp("alone") / "study", "tune.features.neighbours=[5]")


@pytest.fixture(scope="module")
def beside_a_source(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("beside")
    changes = {"trial.unlabelled.weight": 1, "trial.train.epochs": 1, "search.trials": 1}
    study = write_study(root / "study.yaml", toys, changes, tune={"features.neighbours": [3]})
    return run_here(study, root / "study")


def test_the_gain_from_unlabelled_images_is_given_apart(alone):
    controls = {trial.name: trial for trial in alone.trials if trial.kind == "control"}
    assert {name: trial.settings.features.neighbours for name, trial in controls.items()} == {
        "untrained": 0,
        "tuned": 0,
        "neighbours": 5,
    }
    outcome = outcome_of(alone)
    assert ("neighbours", "tuned") in {(each.name, each.against) for each in outcome.overall}
    assert outcome.best_model.accuracy() and "the paper's protocol" in answer_text(outcome)


def test_an_export_gives_its_test_score_again_and_every_format_agrees(toys, alone, tmp_path):
    import onnxruntime

    trial = alone.trials[-1]
    own, onnx = (
        exported(alone, tmp_path / name, "--trial", trial.number, "--format", name) for name in ("cdcls", "onnx")
    )
    result = cli("evaluate", own, "--data", toys.near, "--json").json()
    assert (result["accuracy"], result["unlabelled"]) == (pytest.approx(trial.results["test"].score), 35)

    model, paths = cdcls.load(own), sorted(toys.near.glob("*/*.png"))[::7]
    features, images = model.embed(paths), model.module.prepare(next(model.batches(paths))).numpy()
    served, session = _load_pyfunc(str(own)), onnxruntime.InferenceSession(onnx / "model.onnx")
    assert features.shape == (10, Export.open(own).width)
    np.testing.assert_allclose(session.run(None, {"images": images})[0], features, atol=1e-4)
    np.testing.assert_allclose(
        np.concatenate([served.predict([path.read_bytes()]) for path in paths]), features, atol=1e-4
    )


def test_the_other_commands_take_such_a_study(toys, alone, tmp_path):
    trial, control = alone.trials[-1], alone.trials[2]
    compared = cli(
        "compare",
        toys.backbone,
        exported(alone, tmp_path / "model", "--trial", trial.number),
        "--data",
        toys.near,
        "--json",
    )
    assert compared.json()["b"]["accuracy"] == pytest.approx(trial.results["test"].score)
    with without_ray():
        again = cli("train", alone.folder, "--trial", control.number, "--out", tmp_path / "again", "--json").json()
        why = cli(
            "ablate",
            "--from",
            alone.folder,
            "--trial",
            trial.number,
            "--out",
            tmp_path / "why",
            "--set=seeds=1",
            "--json",
        )
    assert again["trials"][0]["score"] == control.score
    assert {"train.epochs = 0", "features.neighbours = 0"} < {each["name"] for each in why.json()["trials"]}


def test_such_a_result_never_stands_beside_the_paper_s(toys, tmp_path):
    arms = {"plain": {}, "mixed": {"features.neighbours": 3}}
    changes = {"trial.train.epochs": 0}
    study = write_study(
        tmp_path / "study.yaml", toys, changes, arms=arms, seeds=1, published={name: {1: 50.0} for name in arms}
    )
    assert [row["arm"].text for row in published(outcome_of(run_here(study, tmp_path / "out"))).rows] == ["plain"]


def test_a_pool_is_used_only_for_images_of_its_kind(toys, tmp_path):
    wide = write_backbone(tmp_path / "wide", embed_dim=96)
    only_neighbours = f"trial.backbone.name={wide}", "search.trials=0", "tune={features.neighbours: [5]}"
    record = shipped(toys, toys.near, tmp_path / "study", *only_neighbours)
    model = exported(record, tmp_path / "model", "--trial", record.trials[-1].number)
    alike, other = (write_dataset(tmp_path / str(seed), seed=seed, classes=3, per_class=14) for seed in (2, 5))
    found = cli("evaluate", model, "--data", alike, "--data", other, "--part", "all", "--json").json()
    assert [each["unlabelled"] for each in found["results"]] == [35, 0]


def test_each_target_has_its_own_pool(toys, beside_a_source, tmp_path):
    trial = beside_a_source.trials[outcome_of(beside_a_source).verdict.groups["neighbours"][0]]
    whole = exported(beside_a_source, tmp_path / "whole", "--trial", trial.number)
    result = cli("evaluate", whole, "--data", toys.near, "--data", toys.far, "--json").json()
    assert result["accuracy"] == pytest.approx(trial.results["test"].score)
    assert {each["data"]: each["unlabelled"] for each in result["results"]} == {"near": 35, "far": 24}
    support = sorted(toys.far.glob("*/*.png"))
    fitted = cdcls.FewShotClassifier(whole).fit(support, [path.parent.name for path in support])
    assert fitted.encoder_.unlabelled_images == 24
    assert (
        cdcls.load(
            exported(beside_a_source, tmp_path / "far", "--trial", trial.number, "--target", "far")
        ).unlabelled_images
        == 24
    )
    assert "--target" in cli("export", whole, "--out", tmp_path / "onnx", "--format", "onnx", status=2).err


@pytest.mark.parametrize("folder_as_pool", [False, True])
def test_replacing_every_test_image_leaves_the_weights_and_the_pool_unchanged(toys, alone, tmp_path, folder_as_pool):
    _, targets = stored_data(alone.folder, alone.manifest)
    tested = [targets["mine"].dataset.paths[row] for row in targets["mine"].pools["test"].rows]
    exports = []
    for replaced in (False, True):
        images = shutil.copytree(toys.near, tmp_path / f"images-{replaced}")
        for number, path in enumerate(tested if replaced else ()):
            noise = np.random.default_rng(number).integers(256, size=(20, 20, 3), dtype=np.uint8)
            Image.fromarray(noise).save(path.replace(str(toys.near), str(images)))
        pool = [f"targets.mine.unlabelled={images}"] * folder_as_pool
        record = shipped(toys, images, tmp_path / f"study-{replaced}", "tune={features.neighbours: [5]}", *pool)
        exports.append(
            Export.open(exported(record, tmp_path / f"model-{replaced}", "--trial", record.trials[-1].number))
        )
    first, second = ({**each.backbone.tensors, **each.pools["mine"].tensors} for each in exports)
    assert len(first["pool"]) == 35
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_model_has_met_its_pool_and_a_study_keeps_its_own(toys, tmp_path):
    pool = write_dataset(tmp_path / "pool", seed=7)
    record = shipped(toys, toys.near, tmp_path / "study", f"targets.mine.unlabelled={pool}", "search.trials=0")
    assert record.manifest.targets["mine"].unlabelled.images == 60
    assert "has met 60" in cli("evaluate", exported(record, tmp_path / "model"), "--data", pool, status=2).err
    with pytest.raises(cdcls.InputError, match=r"targets\.mine\.unlabelled"):
        shipped(toys, toys.near, tmp_path / "study", f"targets.mine.unlabelled={toys.far}", "search.trials=0")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("trial.unlabelled.weight=0", "`source`"),
        ("space.unlabelled.weight=[0, 1]", "nothing to train on"),
        ("trial.domains.count=2", "acts on the source"),
        ("targets.mine.role=both", "all of its own are test images"),
        ("targets.mine.unlabelled=absent", "absent does not exist"),
    ],
)
def test_a_study_that_cannot_use_them_is_refused(toys, tmp_path, change, named):
    with pytest.raises(cdcls.InputError, match=named):
        shipped(toys, toys.near, tmp_path / "study", change)


def test_without_confirmation_only_the_searched_trials_are_forecast_to_train(alone):
    jobs = remaining_jobs(before_the_start(alone.manifest))
    assert sum(job.count for job in jobs if job.epochs) == alone.manifest.study.search.trials

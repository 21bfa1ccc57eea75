"""What a release wrote opens in every later one.

Each archive in tests/fixtures was written by the release of its format, and is never made again. It has a finished
study and its export, their toy data and backbone, and the status and the features that they gave then. From
format 2 on it also has a classifier and its probabilities. From format 3 on the search has a proxy, a target with
groups and a registered model. Beside it lie an ablation of one of its trials, and the same search, interrupted.
Format 4 adds a study that trained on unlabelled images, and an export of it with their neighbours.
"""

import json
import shutil

import numpy as np
import pytest

import cdcls
import search
from cdcls.model import Export
from search.launch.requested_study import requested_study
from search.record import read_manifest
from tests.toys import ROOT, cli, mlflow_runs, run_here

ARCHIVES = sorted(ROOT.glob("tests/fixtures/format-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def old(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "status.json").read_text())


def assert_still_has(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_still_has(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_still_has(*pair)
    else:
        assert now == pytest.approx(then)


@pytest.mark.slow
def test_a_study_shows_what_it_showed(old, tmp_path):
    assert_still_has(search.status("study"), {key: old[key] for key in ("state", "trials", "comparisons")})
    cli("report", "study")
    assert "Best model" in (tmp_path / "study" / "report.html").read_text("utf-8")


def test_a_studys_weights_and_its_export_give_the_same_features(old, tmp_path):
    images = sorted((tmp_path / "near").glob("*/*"))
    for model in ("export", search.export("study", "again", trial=old["best"])):
        np.testing.assert_allclose(cdcls.load(model, device="cpu").embed(images), np.load("features.npy"), atol=1e-4)
    assert Export.open(search.export("study", "best")).origin.trial == search.status("study")["best"]
    evaluated = cli("evaluate", "export", "--data", "near", "--json").json()
    assert evaluated["part"] == "test"
    stated = old["trials"][old["best"]]["accuracies"]["test"]["near"]
    assert evaluated["accuracy"] == pytest.approx(np.mean(list(stated.values())), abs=0.2)


@pytest.mark.parametrize("old", ARCHIVES[1:], indirect=True, ids=lambda path: path.stem)
def test_a_classifier_gives_the_same_probabilities(old, tmp_path):
    probabilities = cdcls.load("classifier", device="cpu").predict_proba(sorted((tmp_path / "near").glob("*/*")))
    np.testing.assert_allclose(probabilities, np.load("probabilities.npy"), atol=1e-3)


@pytest.mark.slow
def test_a_finished_study_only_tests_its_best_model_and_keeps_its_mlflow_runs(old, tmp_path):
    before = [run.info.run_id for run in mlflow_runs(tmp_path / "study")[2]]
    run_here("study.yaml", tmp_path / "study", views=True)
    for now, then in zip(search.status("study")["trials"], old["trials"], strict=True):
        same = then if then["test_score"] is not None else {key: then[key] for key in ("name", "state", "score")}
        assert_still_has(now, same)
    client, parent, runs = mlflow_runs(tmp_path / "study")
    assert [run.info.run_id for run in runs] == before
    assert "export" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]


def test_a_study_can_be_extended_without_training_anything_again(old, tmp_path):
    record = run_here("study.yaml", tmp_path / "study", "search.trials=6")
    earlier, added = record.trials[: len(old["trials"])], record.trials[len(old["trials"]) :]
    assert [trial.kind for trial in added if trial.kind != "confirm"] == ["search"]
    assert not {trial.training for trial in added if trial.curve} & {trial.training for trial in earlier}
    assert [trial.score for trial in earlier] == [trial["score"] for trial in old["trials"]]
    study = record.manifest.study
    defaults_then = (False, 1) if record.manifest.first_format < 4 else (True, "auto")
    assert (record.manifest.format, study.evaluation.disjoint_groups, study.search.first_rung) == (4, *defaults_then)


@pytest.mark.parametrize("old", ARCHIVES[:3], indirect=True, ids=lambda path: path.stem)
def test_a_study_whose_data_are_now_read_otherwise_says_why_it_cannot_go_on_and_still_exports(old, tmp_path):
    shutil.copy(min(tmp_path.glob("source/*/*")), tmp_path / "near" / "class0" / "newly found.png")
    assert "this release reads them otherwise" in cli("search", "study.yaml", "--out", "study", status=2).err
    model = search.export("study", "again")
    assert cli("evaluate", model, "--data", "near", "--json").json()["left_out"] > 0


@pytest.mark.parametrize("old", ARCHIVES[2:3], indirect=True, ids=lambda path: path.stem)
def test_a_study_that_had_disjoint_groups_keeps_its_sampler_and_one_that_leaked_says_so(old, tmp_path):
    stored = json.loads((path := tmp_path / "study" / "study.json").read_text())
    stored["study"]["evaluation"]["disjoint_groups"], stored["source_in_targets"]["test"] = True, 3
    path.write_text(json.dumps(stored))
    assert read_manifest(path.parent).study.evaluation.disjoint_groups == "format 3"
    assert "let 3 test images train or choose" in " ".join(search.status("study")["cautions"])


@pytest.mark.parametrize("old", ARCHIVES[2:], indirect=True, ids=lambda path: path.stem)
def test_an_interrupted_search_ends_as_the_unbroken_one_did(old, tmp_path):
    record = run_here("study.yaml", tmp_path / "interrupted")
    assert [trial.score for trial in record.trials] == pytest.approx([trial["score"] for trial in old["trials"]])


@pytest.mark.parametrize("old", ARCHIVES[2:], indirect=True, ids=lambda path: path.stem)
def test_an_ablation_shows_what_it_showed(old, tmp_path):
    then = json.loads((tmp_path / "ablation.json").read_text())
    assert_still_has(search.status("ablation"), {key: then[key] for key in ("state", "trials", "comparisons")})


@pytest.mark.slow
@pytest.mark.parametrize("old", ARCHIVES[2:], indirect=True, ids=lambda path: path.stem)
def test_a_registered_model_is_still_there(old, tmp_path):
    cli("search", "study.yaml", "--out", "study")
    client = mlflow_runs(tmp_path / "study")[0]
    model = cdcls.load(client.get_model_version_download_uri("toy", "1").removeprefix("file://"), device="cpu")
    np.testing.assert_allclose(model.embed(sorted(tmp_path.glob("near/*/*"))), np.load("features.npy"), atol=1e-4)


@pytest.mark.parametrize("old", ARCHIVES[3:], indirect=True, ids=lambda path: path.stem)
def test_a_study_of_unlabelled_images_and_its_export_keep_their_pool(old, tmp_path):
    then = json.loads((tmp_path / "unlabelled.json").read_text())
    assert_still_has(search.status("unlabelled"), {key: then[key] for key in ("state", "best", "trials")})
    images = sorted(tmp_path.glob("near/*/*"))
    again = search.export("unlabelled", "again", trial=Export.open(tmp_path / "pooled").origin.trial)
    for model in ("pooled", again):
        np.testing.assert_allclose(cdcls.load(model, device="cpu").embed(images), np.load("pooled.npy"), atol=1e-4)


@pytest.mark.parametrize("old", ARCHIVES[:3], indirect=True, ids=lambda path: path.stem)
def test_an_older_study_resumes_from_its_own_text_and_not_from_a_shipped_study_of_today(old, tmp_path):
    resumed, new = (requested_study("demo", tmp_path / folder) for folder in ("study", "new"))
    assert resumed.space == read_manifest(tmp_path / "study").study.space != new.space

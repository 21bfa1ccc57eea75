"""What a release wrote opens in every later one.

Each archive in tests/fixtures was written by the release of its format, and is never made again. It has a finished
study and its export, their toy data and backbone, and the status and the features that they gave then. From
format 2 on it also has a classifier and its probabilities.
"""

import json
import re
import shutil

import numpy as np
import pytest

import cdcls
import search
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
    assert_still_has(search.status("study"), {key: old[key] for key in ("state", "best", "trials", "comparisons")})
    cli("report", "study")
    assert re.search("Against “?baseline", (tmp_path / "study" / "report.html").read_text("utf-8"))


def test_a_studys_weights_and_its_export_give_the_same_features(old, tmp_path):
    images = sorted((tmp_path / "near").glob("*/*"))
    for model in ("export", search.export("study", "again")):
        np.testing.assert_allclose(cdcls.load(model, device="cpu").embed(images), np.load("features.npy"), atol=1e-4)
    evaluated = cli("evaluate", "export", "--data", "near", "--json").json()
    assert evaluated["part"] == "test"
    assert evaluated["accuracy"] == pytest.approx(old["trials"][old["best"]]["test_score"], abs=0.2)


@pytest.mark.parametrize("old", ARCHIVES[1:], indirect=True, ids=lambda path: path.stem)
def test_a_classifier_gives_the_same_probabilities(old, tmp_path):
    probabilities = cdcls.load("classifier", device="cpu").predict_proba(sorted((tmp_path / "near").glob("*/*")))
    np.testing.assert_allclose(probabilities, np.load("probabilities.npy"), atol=1e-3)


@pytest.mark.slow
def test_a_finished_study_has_nothing_to_do_and_keeps_its_mlflow_runs(old, tmp_path):
    before = [run.info.run_id for run in mlflow_runs(tmp_path / "study")[2]]
    assert_still_has(cli("search", "study.yaml", "--out", "study", "--json").json()["trials"], old["trials"])
    client, parent, runs = mlflow_runs(tmp_path / "study")
    assert [run.info.run_id for run in runs] == before
    assert "export" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]


def test_a_study_can_be_extended_without_training_anything_again(old, tmp_path):
    record = run_here("study.yaml", tmp_path / "study", "search.trials=6", "confirm.finalists=0")
    assert [trial.kind for trial in record.trials[len(old["trials"]) :]] == ["search"]
    assert [trial.score for trial in record.trials[:-1]] == [trial["score"] for trial in old["trials"]]

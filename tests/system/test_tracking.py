"""What MLflow's store holds. Its pages, and a tracking server, are in test_pages.py."""

import math
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import cdcls
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record
from search.tracking.store import Store
from search.tracking.ui import caught_up
from tests.toys import cli, mlflow_runs, run_here


def catch_up(folder):
    with caught_up(folder, write_best):
        return mlflow_runs(folder)


@pytest.fixture(scope="module")
def mirrored(won, tmp_path_factory):
    shutil.copytree(won.folder, out := tmp_path_factory.mktemp("mirrored") / "out")
    cli("export", out, "--out", out.parent / "model", "--register", "mine")
    return out


@pytest.fixture
def out(mirrored, tmp_path):
    return shutil.copytree(mirrored, tmp_path / "a laptop")


def test_a_moved_study_keeps_its_runs_artifacts_and_registered_models(toys, won, mirrored, out, monkeypatch):
    import mlflow

    monkeypatch.chdir(out.parent)
    assert [path.name for path in sorted((out / "mlflow").iterdir())] == ["artifacts", "mlflow.db"]  # nothing to lose
    client, parent, runs = catch_up(out)
    assert [run.info.run_id for run in runs] == [run.info.run_id for run in mlflow_runs(mirrored)[2]]
    assert len(runs) == len(won.trials)
    assert "a%20laptop" in parent.info.artifact_uri and "a%20laptop" in client.get_model_version("mine", "1").source
    assert client.list_artifacts(parent.info.run_id, "export")

    paths = sorted(map(str, toys.near.glob("*/*")))[:3]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    for address in ("models:/mine/1", f"runs:/{parent.info.run_id}/export"):
        np.testing.assert_allclose(
            mlflow.pyfunc.load_model(address).predict(paths),
            cdcls.load(mirrored.parent / "model").embed(paths),
            atol=1e-5,
        )


def test_sending_everything_again_doubles_nothing(won, out):
    client, parent, runs = catch_up(out)
    client.delete_tag(runs[0].info.run_id, "cdcls.revision")  # as if a kill had come just before it was set
    client.update_run(runs[0].info.run_id, "RUNNING")
    client.create_run(parent.info.experiment_id, tags={"cdcls.study": won.manifest.id, "trial": "1"})  # a late answer
    again = catch_up(out)[2]
    assert len(again) == len(runs) and "RUNNING" not in {run.info.status for run in again}
    assert again[1].data.metrics == pytest.approx(runs[1].data.metrics)
    assert len(client.get_metric_history(runs[0].info.run_id, "loss/total")) == 1


def test_the_parent_has_the_scores_of_the_answer_and_durations_are_working_time(won, mirrored):
    _, parent, runs = mlflow_runs(mirrored)
    said = "{best_score:.2f} over 2 fresh seeds, and {best_test_score:.2f} on the test".format(**parent.data.metrics)
    assert said in cli("status", mirrored).out
    seconds = [trial.seconds for trial in won.trials]
    durations = [(run.info.end_time - run.info.start_time) / 1000 for run in [parent, *runs]]
    assert durations == pytest.approx([sum(seconds), *seconds], abs=0.001)


def test_children_follow_a_parent_that_was_made_anew(out):
    client, parent, _ = mlflow_runs(out)
    client.delete_run(parent.info.run_id)
    _, anew, runs = catch_up(out)
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {anew.info.run_id} != {parent.info.run_id}
    assert client.list_artifacts(anew.info.run_id, "export")


def test_a_winner_that_is_no_longer_one_loses_its_mark_and_its_test_score(won, out):
    run_here(won.manifest.study.updated(search=won.manifest.study.search.replace({"trials": 9})), out, reports=0)
    _, parent, runs = catch_up(out)
    best = kind_of(Record.open(out)).best_trial()
    assert best.number != kind_of(won).best_trial().number and math.isnan(parent.data.metrics["best_test_score"])
    for marked in (lambda run: "best" in run.data.tags, lambda run: "★" in run.info.run_name):
        assert [run for run in runs if marked(run)] == [runs[best.number]]
    assert parent.data.metrics["best_score"] == round(best.score, 2)


def test_a_damaged_database_is_set_aside_and_rebuilt(won, out):
    catch_up(out)  # so that this process has connections to it
    database = out / "mlflow/mlflow.db"
    database.write_bytes(damaged := database.read_bytes()[:300_000])
    assert "is damaged" in cli("export", out, "--out", out.parent / "model", "--register", "mine").err
    assert [path.read_bytes() for path in database.parent.glob("mlflow.db.damaged-*")] == [damaged]
    assert len(mlflow_runs(out)[2]) == len(won.trials)


def test_only_damage_counts_as_damage(out, monkeypatch):
    store = Store(out)
    whole, connect = store.database.read_bytes(), sqlite3.connect
    for content in (b"", b"text " * 1000, whole[:50], whole[:8192] + bytes(len(whole) - 8192)):
        store.database.write_bytes(content)
        assert store._damage()
    store.database.write_bytes(whole)
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(path, timeout=0))
    with closing(connect(store.database)) as writer, pytest.raises(sqlite3.OperationalError, match="locked"):
        writer.execute("BEGIN EXCLUSIVE")
        store.prepare()
    assert store.database.read_bytes() == whole


def test_a_search_goes_on_while_the_ui_is_starting(won, out):
    with caught_up(out, write_best):
        extended = run_here(out, out, f"search.trials={won.manifest.study.search.trials + 1}")
    assert len(extended.trials) > len(won.trials) and extended.manifest.state == "finished"
    assert len(catch_up(out)[2]) == len(extended.trials)

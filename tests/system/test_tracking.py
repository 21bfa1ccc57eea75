"""What MLflow's store holds. Its pages are in test_pages.py, and a server in test_tracking_server.py."""

import errno
import logging
import math
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from importlib.metadata import EntryPoints

import numpy as np
import pytest

import cdcls
import search
from cdcls.model import Export
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record
from search.results.outcome import outcome_of
from search.tracking import Tracker
from search.tracking.content import result_tags
from search.tracking.mirror import Mirror
from search.tracking.store import Store
from search.tracking.ui import caught_up, viewing
from tests.stand_in import scoring
from tests.toys import cli, mlflow_runs, run_here, write_study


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
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()  # it would go on writing a run's artifacts to an earlier copy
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
    model = cli("status", mirrored, "--json").json()["best_model"]
    scores = [parent.data.metrics[key] for key in ("best_score", "best_test_score")]
    assert scores == [round(model["score"], 2), round(model["accuracy"], 2)]
    seconds = [trial.seconds for trial in won.trials]
    durations = [(run.info.end_time - run.info.start_time) / 1000 for run in [parent, *runs]]
    assert durations == pytest.approx([sum(seconds), *seconds], abs=0.001)


def test_the_starred_run_has_the_result_the_cautions_and_a_model_to_register(won, mirrored):
    client, _, runs = mlflow_runs(mirrored)
    starred, status = runs[kind_of(won).best_trial().number], cli("status", mirrored, "--json").json()
    tags = starred.data.tags
    assert tags["result"] == "best model: {accuracy:.2f}% ({low:.1f} to {high:.1f}) on the test images".format_map(
        status["best_model"]
    )
    assert status["cautions"] and all(caution in tags["cautions"] for caution in status["cautions"])
    assert tags["mlflow.note.content"].count("**Caution:**") == len(status["cautions"])
    assert '"artifact_path": "export"' in tags["mlflow.log-model.history"]
    assert "export/MLmodel" in [file.path for file in client.list_artifacts(starred.info.run_id, "export")]


def test_an_ablations_runs_have_their_arms_mean(toys, tmp_path):
    arms = {"early": {"cls.block": 1}, "late": {"cls.block": 2}}
    with scoring(lambda job: 50 + job.settings.cls.block):
        record = run_here(write_study(tmp_path / "s.yaml", toys, arms=arms, seeds=2), tmp_path / "out")
    results = {number: tags["result"] for number, tags in result_tags(outcome_of(record)).items()}
    means = {
        name: "{accuracy:.2f}% ({low:.1f} to {high:.1f})".format_map(each)
        for name, each in search.status(record.folder)["settings"].items()
    }
    assert results.pop(1).startswith("best model: ")
    assert results == {
        0: f"settings: {means['early']} on the test images, mean of 2 seeds",
        2: f"settings: {means['early']} on the test images, mean of 2 seeds",
        3: f"best settings: {means['late']} on the test images, mean of 2 seeds",
    }


def test_a_proxy_trial_is_never_uploaded_or_registered_as_the_winner(toys, tmp_path):
    changes = {"search.trials": 1, "confirm.finalists": 1, "trial.train.epochs": 2}
    study = write_study(tmp_path / "s.yaml", toys, changes, space={"domains.count": [2]})
    with scoring(lambda job: 90 if job.settings.train.epochs == 1 else 50):
        record = run_here(study, out := tmp_path / "out", "search.proxy={train.epochs: 1}", reports=4)
    best = kind_of(record).best_trial()
    assert best.proxy and "no model" in result_tags(outcome_of(record))[best.number]["mlflow.note.content"]
    assert "ran under the proxy" in cli("export", out, "--out", tmp_path / "m", "--register", "mine", status=2).err
    Mirror(Store(out), record).write_artifacts(record, lambda *_: pytest.fail("it was exported"))
    assert not (out / "mlflow/artifacts").exists()


def test_a_best_model_that_is_overtaken_loses_its_mark(won, out):
    extended = won.manifest.study.updated(search=won.manifest.study.search.replace({"trials": 4}))
    run_here(extended, out, reports=0)
    _, parent, runs = catch_up(out)
    assert [int(run.data.tags["trial"]) for run in runs if "★" in run.info.run_name] == [
        kind_of(won).best_trial().number
    ]
    assert parent.data.metrics["best_test_score"] > 0  # the last result stands

    record = Record.open(out)
    record.manifest.verdicts, best = [], record.trials[2]
    best.results["select"].accuracies = {"near": {1: 100}, "far": {1: 100}}
    best.results["select"].time = time.time()
    record.save_trial(best)
    record.save_manifest()
    _, parent, runs = catch_up(out)
    assert math.isnan(parent.data.metrics["best_test_score"])
    for tag in ("best", "result", "mlflow.note.content"):
        assert [run for run in runs if tag in run.data.tags] == [runs[best.number]]
    assert [run for run in runs if "★" in run.info.run_name] == [runs[best.number]]
    assert parent.data.metrics["best_score"] == round(best.score, 2)
    export = Export.open(out / "mlflow/artifacts" / parent.info.run_id / "artifacts/export")
    assert export.origin.trial == int(parent.data.tags["export.trial"]) == best.number  # nothing points at it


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
        assert store._is_damaged()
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


def test_studies_that_share_a_database_keep_out_of_each_others_folders(won, out, tmp_path, monkeypatch):
    """The database is the first study's own, where the experiment `cdcls won` keeps its artifacts."""
    catch_up(out)
    shared, registry = (shutil.copy(out / "mlflow/mlflow.db", tmp_path / name) for name in ("all.db", "registry.db"))
    other, before = Record.open(shutil.copytree(won.folder, tmp_path / "other/won")), set(out.rglob("*"))
    other.manifest.id = "another"
    other.save_manifest()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared}")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{registry}")
    register = ["export", other.folder, "--register", "theirs", "--out"]

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "cdcls won")
    assert "in another study's folder" in cli(*register, tmp_path / "refused", status=2).err
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert str(registry) in cli(*register, tmp_path / "model").err
    store = Store(other.folder)
    assert store.client().get_model_version("theirs", "1").source.startswith((tmp_path / "mlflow-artifacts").as_uri())
    assert [model.name for model in store.client(store.uri).search_registered_models()] == ["mine"]
    assert set(out.rglob("*")) == before


@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        ("./mlruns", "sqlite:////PATH/mlflow.db"),
        ("file:///data/mlruns", "no longer keeps runs in folders"),
        ("user:s3cret@localhost:5000", "http://HOST:5000"),
        ("http://user:s3cret@127.0.0.1:port", "host or port"),
        ("s3://bucket/mlflow", "no kind of address"),
        ("postgres://user:s3cret@127.0.0.1/mlflow", "postgresql://"),
        ("postgresql+psycopg2://user:s3cret@127.0.0.1/mlflow", "psycopg2, is not installed"),
        ("postgresql+nothing://127.0.0.1/mlflow", "not a database's address"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite:////dev/null/mlflow.db", "nothing can be written in /dev/null"),
        ("azureml://workspace.invalid/v1", "needs its plugin"),
    ],
)
@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
def test_an_address_that_cannot_work_is_refused_at_the_start(toys, tmp_path, monkeypatch, variable, address, remedy):
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    monkeypatch.setattr("search.tracking.store.entry_points", lambda group: EntryPoints())
    monkeypatch.setenv(variable, address)
    refused = cli("search", write_study(tmp_path / "s.yaml", toys), "--out", tmp_path / "out", status=2).err
    assert variable in refused and remedy in refused and "s3cret" not in refused
    assert not (tmp_path / "out").exists()


def test_without_locks_the_study_goes_on_and_the_ui_shows_a_copy(won, out, tmp_path, monkeypatch, caplog):
    def lock_only_elsewhere(file, mode):
        if os.readlink(f"/dev/fd/{file.fileno()}").startswith(str(tmp_path)):
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", lock_only_elsewhere)
    monkeypatch.setattr(logging.getLogger("search"), "propagate", True)
    (tracker := Tracker(out, write_best)).start()
    tracker.finish(hurried=False)
    assert "without locks" in caplog.text and "Set MLFLOW_TRACKING_URI to a server" in caplog.text
    with viewing([out], write_best) as view:
        assert not view.store.folder.is_relative_to(tmp_path)
        assert len(mlflow_runs(uri=view.store.uri)[2]) == len(won.trials)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new/mlflow.db")
    assert "a file on a local disk" in cli("ui", out, status=2).err

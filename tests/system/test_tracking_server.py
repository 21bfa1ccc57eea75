"""Against a real `mlflow server` on a real PostgreSQL."""

import shutil
import socket

import numpy as np
import pytest

import cdcls
import search
from search.exporting import write_best
from search.kinds import kind_of
from search.record import Record
from search.tracking.mirror import Mirror
from search.tracking.store import Store
from search.tracking.ui import caught_up
from tests.stand_in import favouring
from tests.system.mlflow_page import expect_winner, open_runs
from tests.system.servers import free_port, mlflow_command, postgresql
from tests.toys import cli, command, run_here, write_study


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with postgresql() as database, mlflow_command(folder, "server", f"--backend-store-uri={database}") as address:
        yield address


@pytest.fixture
def client(server, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    return MlflowClient(server, server)


def runs_of(client, record):
    """The study's active runs in all experiments, by their trial's number or as "study"."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, f"tags.`cdcls.study` = '{record.manifest.id}'")
    by_key = {run.data.tags.get("trial", "study"): run for run in runs}
    assert len(by_key) == len(runs), "a run is doubled"
    return by_key


def catch_up(folder):
    with caught_up(folder, write_best) as mirror:
        return mirror.experiment


@pytest.fixture
def fresh(won, tmp_path):
    """A study that the server has not seen."""
    record = Record.open(shutil.copytree(won.folder, tmp_path / "won"))
    record.manifest.id = "".join(filter(str.isalnum, tmp_path.name))
    record.save_manifest()
    return record


def test_a_registered_winner_keeps_its_weights_when_the_search_is_extended(client, toys, tmp_path, without_pdfs):
    import mlflow

    def features(address):
        return mlflow.pyfunc.load_model(address).predict(paths)

    def winners_features(name):
        return cdcls.load(search.export(out, tmp_path / name)).embed(paths)

    changes = {"search.trials": 1, "trial.train.epochs": 1, "confirm.finalists": 1, "confirm.seeds": 2, "keep": "best"}
    study, out = write_study(tmp_path / "s.yaml", toys, changes, space={"domains.count": [2]}), tmp_path / "out"
    paths = sorted(toys.near.glob("*/*"))[:3]
    with favouring(count=2, share=0.8):
        record = run_here(study, out, views=True)
    first, runs, before = kind_of(record).best_trial(), runs_of(client, record), winners_features("first")
    assert len(runs) == len(record.trials) + 1 and {run.info.status for run in runs.values()} == {"FINISHED"}

    client.create_registered_model("mine")
    for run in (runs[str(first.number)], runs["study"]):  # the request of the UI's button, which copies nothing
        client.create_model_version("mine", f"{run.info.artifact_uri}/export", run.info.run_id)
    assert cli("export", out, "--out", tmp_path / "copy", "--register", "mine", "--json").json()["version"] == "3"

    with favouring(count=3):
        record = run_here(study, out, "search.trials=2", "space.domains.count=[2, 3]", views=True)
    second, after = kind_of(record).best_trial(), winners_features("second")
    assert record.weights_of(record.trials[first.number]) is None and np.abs(after - before).max() > 0.01
    for version in (1, 2, 3):
        np.testing.assert_allclose(features(f"models:/mine/{version}"), before, atol=1e-5)
    starred = runs_of(client, record)[str(second.number)]
    assert "★" in starred.info.run_name
    np.testing.assert_allclose(features(f"runs:/{starred.info.run_id}/export"), after, atol=1e-5)


def test_long_and_odd_texts_are_cut_to_fit_and_a_refused_run_holds_up_no_other(client, fresh):
    fresh.manifest.name = "study " * 60
    first, second, third = fresh.trials[:3]
    first.name, first.error = "λ" * 300, "a NUL \0 and half a character \udc80 " * 400
    first.curve[0].losses |= {"x" * 300 + "a": 1.0, "x" * 300 + "b": 2.0}
    mirror = Mirror(Store(fresh.folder), fresh)
    mirror.write_trial(first)
    run = runs_of(client, fresh)["0"]
    assert run.info.run_name.startswith("0 λλλ") and len(run.info.run_name) == 250
    assert sorted(value for key, value in run.data.metrics.items() if "xxx" in key) == [1, 2]

    tags = {"cdcls.study": fresh.manifest.id, "trial": "1"}
    client.log_param(client.create_run(mirror.experiment, tags=tags).info.run_id, "train.epochs", "cannot be changed")
    mirror = Mirror(Store(fresh.folder), fresh)
    for trial in (second, third):
        mirror.write_trial(trial)
    assert runs_of(client, fresh)["2"].info.status == "FINISHED"


def test_what_is_deleted_or_renamed_in_the_ui_stays_so(client, fresh, monkeypatch):
    experiment, runs = catch_up(fresh.folder), runs_of(client, fresh)
    mirror = Mirror(Store(fresh.folder), fresh)
    client.rename_experiment(experiment, "for the paper")
    for key in ("0", "study", str(kind_of(fresh).best_trial().number)):
        client.delete_run(runs.pop(key).info.run_id)
    fresh.trials[0].seconds += 1
    mirror.catch_up(fresh, write_best)  # as a driver would that was running meanwhile
    assert catch_up(fresh.folder) == experiment and runs_of(client, fresh).keys() == runs.keys()
    assert f"/experiments/{experiment}/" in cli("ui", fresh.folder).out
    refused = cli("export", fresh.folder, "--out", fresh.folder.parent / "model", "--register", "gone", status=2)
    assert "Restore it" in refused.err

    client.delete_experiment(experiment)
    assert f"mlflow experiments restore -x {experiment}" in cli("ui", fresh.folder, status=2).err
    assert runs_of(client, fresh) == {}
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "anew")
    Mirror(Store(fresh.folder), fresh)
    assert client.get_experiment(runs_of(client, fresh)["study"].info.experiment_id).name == "anew"


def test_an_experiment_can_be_given_by_its_id(client, fresh, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := client.create_experiment("the team's"))
    assert Mirror(Store(fresh.folder), fresh).experiment == experiment
    for wrong in ("4711", "the team's"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", wrong)
        assert f"MLFLOW_EXPERIMENT_ID is {wrong}" in cli("ui", fresh.folder, status=2).err


def test_a_server_that_is_down_or_hangs_holds_nothing_up(client, server, toys, tmp_path, monkeypatch, without_pdfs):
    def with_password(address):
        return address.replace("//", "//user:s3cret-word@")

    study, out = write_study(tmp_path / "study.yaml", toys, space=None), tmp_path / "out"
    train = ["train", study, "--out", out]
    # In a process of its own, to see all that libraries print.
    down = command(*train, MLFLOW_TRACKING_URI=with_password(f"http://127.0.0.1:{free_port()}"))
    assert "MLflow is behind" in down.stderr and "finished" in down.stdout
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", with_password(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        hung = cli(*train)
    assert "MLflow is behind" in hung.err

    monkeypatch.setenv("MLFLOW_TRACKING_URI", with_password(server))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    up, link = cli(*train), cli("ui", out)
    runs = runs_of(client, Record.open(out))
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 2
    assert len(client.get_metric_history(runs["0"].info.run_id, "loss/total")) == 3
    assert "export/MLmodel" in {file.path for file in client.list_artifacts(runs["study"].info.run_id, "export")}
    assert "s3cret" not in str([down.stdout, down.stderr, hung, up, link])
    assert not any(b"s3cret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_the_link_to_a_server_shows_the_winner(browser, client, fresh, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "linked")
    link = cli("ui", fresh.folder)
    as_if_remote = "localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = true"  # its panel stays shut
    page = open_runs(browser, link.out.strip(), as_if_remote)
    page.get_by_role("button", name=link.err.split('"')[1]).click()
    expect_winner(page, fresh)
    page.reload()
    expect_winner(page, fresh)
    page.close()


def test_a_managed_service_is_a_server(client, server, fresh, tmp_path, monkeypatch):
    """Its plugin is one of ours, which leads to our server."""
    from mlflow.tracking._tracking_service import utils as tracking

    scheme, address = "arn", "arn:aws:sagemaker:nowhere:0:server/mine"
    plugin = tmp_path / "site/stand_in-1.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(f"[mlflow.tracking_store]\n{scheme} = stand_in:store\n")
    monkeypatch.syspath_prepend(plugin.parent)
    monkeypatch.setitem(
        tracking._tracking_store_registry._registry, scheme, lambda **_: tracking._get_rest_store(server)
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", scheme)
    monkeypatch.setattr(Mirror, "write_artifacts", lambda *_: None)  # the service's own plugin would carry them

    assert cli("ui", fresh.folder).out.strip() == f"Open the experiment {scheme!r} in the MLflow UI of {address}."
    assert client.get_experiment_by_name(scheme).artifact_location.startswith("mlflow-artifacts:")
    assert len(runs_of(client, fresh)) == len(fresh.trials) + 1 and not (fresh.folder / "mlflow").exists()

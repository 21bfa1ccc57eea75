"""What a user does in MLflow's UI is theirs alone, and outlasts what cdcls writes there."""

import shutil

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import cdcls
from search.exporting import write_best
from search.kinds import kind_of
from search.record.repair import delete_stale_files
from search.tracking import mirror
from search.tracking.content import NOTE_TAG
from search.tracking.models import check_model_name
from search.tracking.store import Store
from search.tracking.ui import Doorkeeper, caught_up
from tests.stand_in import scoring
from tests.toys import cli, mlflow_runs, run_here, write_study


@pytest.fixture(scope="module")
def registered(toys, tmp_path_factory):
    """One training whose model is registered."""
    root = tmp_path_factory.mktemp("registered")
    record = run_here(write_study(root / "s.yaml", toys, {"trial.train.epochs": 0}), root / "out", kind="train")
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    def create_while_the_study_ends(self, *arguments, create=SqlAlchemyStore.__init__):
        create(self, *arguments)
        delete_stale_files(record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SqlAlchemyStore, "__init__", create_while_the_study_ends)
        Store(record.folder).prepare()
    cli("export", record.folder, "--out", root / "model", "--register", "mine")
    return record.folder


def test_registered_models_outlast_the_mlflow_folder(registered, toys, tmp_path):
    from mlflow.artifacts import download_artifacts

    client, parent, _ = mlflow_runs(registered)
    for _ in range(2):
        client.create_model_version("mine", f"runs:/{parent.info.run_id}/export", description="for the clinic")
    client.delete_model_version("mine", "2")
    client.set_registered_model_alias("mine", "champion", "3")
    Store(registered).keep_models()

    out = shutil.copytree(registered, tmp_path / "out", ignore=shutil.ignore_patterns("mlflow"))
    assert cli("export", out, "--out", tmp_path / "model", "--register", "mine", "--json").json()["version"] == 4
    client, paths = Store(out).client(), sorted(toys.near.glob("*/*"))[:3]
    assert client.get_model_version_by_alias("mine", "champion").description == "for the clinic"
    for version in ("1", "3"):
        files = download_artifacts(client.get_model_version_download_uri("mine", version))
        assert files.startswith(str(out))
        np.testing.assert_array_equal(cdcls.load(files).embed(paths), cdcls.load(tmp_path / "model").embed(paths))
    assert len(list((out / "registry").glob("*/MLmodel"))) == 3


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "an earlier one"])
def test_extending_a_study_keeps_what_the_user_wrote(toys, tmp_path, monkeypatch, marked):
    def catch_up():
        with caught_up(out, write_best):
            return mlflow_runs(out)

    monkeypatch.setattr(mirror.Mirror, "write_artifacts", lambda *_: None)
    changes = {"search.sampler": "grid", "search.early_stopping": "none", "trial.train.epochs": 1}
    space = {"cls.block": [2], "domains.count": [1], "domains.orth_weight": [5]}
    study, out = write_study(tmp_path / "s.yaml", toys, changes, space=space), tmp_path / "out"
    with scoring(lambda job: 30 * job.settings.cls.block + 10 * (job.settings.domains.count == 0)):
        first = kind_of(run_here(study, out)).best_trial().number
        client, parent, runs = catch_up()
        assert "best.domains.orth_weight" in parent.data.tags
        for run in (parent, runs[first]):
            client.update_run(run.info.run_id, name="for the paper")
            client.set_tag(run.info.run_id, NOTE_TAG, "my notes")
            client.set_tag(run.info.run_id, "reviewed", "yes")
            if not marked:
                client.delete_tag(run.info.run_id, "cdcls.written")
        second = kind_of(run_here(study, out, "space.domains.count=[1, 0]")).best_trial().number

    _, parent, runs = catch_up()
    for run in (parent, runs[first]):
        kept = run.data.tags[NOTE_TAG if marked else "earlier description"]
        assert (run.info.run_name, kept, run.data.tags["reviewed"]) == ("for the paper", "my notes", "yes")
    assert "best.domains.orth_weight" not in parent.data.tags and parent.data.tags["best.trial"] == str(second)
    assert [run for run in runs if "best" in run.data.tags or "★" in run.info.run_name] == [runs[second]]


@pytest.mark.parametrize("name", ["", " ", "a/b", "a:b", "..", "why?", "x" * 257])
def test_a_name_that_no_model_can_have_is_refused(name):
    with pytest.raises(cdcls.InputError, match="no name for a model"):
        check_model_name(name)


def behind(doorkeeper):
    application = FastAPI()
    application.api_route("/{path:path}", methods=["GET", "POST"])(lambda: "let in")
    application.middleware("http")(doorkeeper)
    return application


def test_only_the_printed_address_lets_a_browser_in(tmp_path):
    application = behind(doorkeeper := Doorkeeper(Store(tmp_path), 5000))
    for token, again in ((doorkeeper.first_visit, 401), (doorkeeper.token, 200)):
        browser = TestClient(application)
        assert browser.get("/").status_code == browser.get("/?token=wrong").status_code == 401
        assert browser.post("/ajax-api/2.0/mlflow/runs/delete").status_code == 401
        assert browser.get(f"/?token={token}").status_code == 200
        assert browser.post("/ajax-api/2.0/mlflow/runs/delete").status_code == 200
        assert browser.get("/", headers={"sec-fetch-site": "same-site"}).status_code == 401
        assert TestClient(application).get(f"/?token={token}").status_code == again


def test_a_temporary_copy_takes_no_change_that_it_would_lose(tmp_path):
    doorkeeper = Doorkeeper(Store(tmp_path, temporary=True), 5000)
    browser = TestClient(behind(doorkeeper), headers={"authorization": f"Bearer {doorkeeper.token}"})
    assert browser.post("/ajax-api/2.0/mlflow/runs/search").status_code == 200
    for change in ("registered-models/create", "model-versions/create", "runs/set-tag"):
        assert "temporary copy" in browser.post(f"/ajax-api/2.0/mlflow/{change}").json()["message"]

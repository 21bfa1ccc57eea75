import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import cdcls
from search.exporting import write_best
from search.tracking.ui import _answers, caught_up, free_port
from tests.toys import cli, command, mlflow_runs, wait_for, write_study


@contextmanager
def mlflow_server(folder, port):
    arguments = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
    ]
    with subprocess.Popen(
        ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", sys.executable, "-m", "mlflow", "server", *arguments],
        cwd=folder,
    ) as server:
        try:
            wait_for(lambda: _answers(port))
            yield psutil.Process(server.pid)
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


def test_a_server_that_is_down_or_hangs_holds_nothing_up_and_catches_up(toys, tmp_path, monkeypatch):
    port = free_port(5700)
    uri, out = f"http://user:s3cret-word@127.0.0.1:{port}", tmp_path / "out"
    train = ["train", write_study(tmp_path / "study.yaml", toys, {"trial.domains.count": 2}, space=None), "--out", out]
    down = command(*train, MLFLOW_TRACKING_URI=uri)  # in a process of its own, to see all that libraries print
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert "MLflow is behind" in down.stderr and "finished" in down.stdout
    with mlflow_server(tmp_path, port) as server:
        frozen = server.children(recursive=True)
        for process in frozen:
            process.suspend()
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        hung = cli(*train)
        assert "MLflow is behind" in hung.err
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        for process in frozen:
            process.resume()
        up, link = cli(*train), cli("ui", out)
        client, parent, runs = mlflow_runs(uri=uri)
        assert [run.info.status for run in [parent, *runs]] == ["FINISHED"] * 3
        assert len(client.get_metric_history(runs[1].info.run_id, "loss/total")) == 3
        assert "export/MLmodel" in {file.path for file in client.list_artifacts(parent.info.run_id, "export")}
    assert link.out.startswith(f"http://127.0.0.1:{port}/#/experiments/")
    assert "s3cret" not in str([down.stdout, down.stderr, hung, up, link])
    assert not any(b"s3cret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_moved_study_keeps_its_runs_artifacts_and_registered_models(toys, searched, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    shutil.copytree(searched.folder, tmp_path / "here")
    assert cli("export", "here", "--out", "model", "--register", "mine", "--json").json()["version"] == 1
    before = [run.info.run_id for run in mlflow_runs(tmp_path / "here")[2]]
    shutil.move(tmp_path / "here", moved := tmp_path / "a laptop")
    with caught_up(moved, write_best) as mirror:
        client, parent, runs = mlflow_runs(moved)
    assert [run.info.run_id for run in runs] == before and len(before) == len(searched.trials)
    assert client.list_artifacts(parent.info.run_id, "export")

    paths = sorted(map(str, toys.near.glob("*/*")))[:3]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mirror.store.uri)
    for address in ("models:/mine/1", f"runs:/{parent.info.run_id}/export"):
        np.testing.assert_allclose(
            mlflow.pyfunc.load_model(address).predict(paths), cdcls.load("model").embed(paths), atol=1e-5
        )


def test_sending_everything_again_doubles_nothing(searched, tmp_path):
    shutil.copytree(searched.folder, out := tmp_path / "out")
    with caught_up(out, write_best):
        client, parent, runs = mlflow_runs(out)
    client.delete_tag(runs[0].info.run_id, "cdcls.revision")  # as if a kill had come just before it was set
    client.update_run(runs[0].info.run_id, "RUNNING")
    client.create_run(parent.info.experiment_id, tags={"cdcls.study": searched.head.id, "trial": "1"})  # a late answer
    with caught_up(out, write_best):
        again = mlflow_runs(out)[2]
    assert len(again) == len(runs) and "RUNNING" not in {run.info.status for run in again}
    assert again[1].data.metrics == pytest.approx(runs[1].data.metrics)
    assert len(client.get_metric_history(runs[0].info.run_id, "loss/total")) == 3

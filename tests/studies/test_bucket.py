"""Studies and datasets on a real S3 server. `tests/system/test_cluster.py` and `tests/clusters` add Ray."""

import os
import threading
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

import search
from cdcls import InputError, bucket
from cdcls.data import DataSpec, open_dataset
from search.exporting import write_best
from search.record import Record, driver_lock, has_driver, lock
from search.schedule.coordinator import Coordinator
from search.schedule.watchdog import Watchdog
from search.tracking.ui import viewing
from tests.buckets import another_machine
from tests.toys import cli, run_here, wait_for, without_ray, write_study

pytestmark = pytest.mark.slow

RUN = Path("s3://lab/run")


@pytest.fixture(scope="module", autouse=True)
def short_leases():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "RENEWAL_SECONDS", 0.3)
        yield


@pytest.fixture(scope="module")
def runs(s3, toys, tmp_path_factory):
    """One search on a disk. And in a bucket, where it is killed, and goes on elsewhere through an outage."""
    root = tmp_path_factory.mktemp("runs")
    changes = {"search.trials": 1, "trial.train.epochs": 2, "evaluation.shots": [1]}
    whole = {"space": {"domains.count": [2]}, "targets": {"far": str(toys.far)}}
    study = write_study(root / "s.yaml", toys, changes, **whole)
    data = f"targets.far={s3.upload(toys.far, 'data/far')}"
    with another_machine():
        run_here(study, RUN, data, reports=6)

    handle_report, outage = Coordinator.handle_report, threading.Timer(3, s3.tell, ["start"])

    def in_an_outage(*arguments):
        if outage.ident is None:
            s3.tell("stop")
            outage.start()
        return handle_report(*arguments)

    with another_machine(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Coordinator, "handle_report", in_an_outage)
        resumed = run_here(study, RUN, data)
    return SimpleNamespace(study=study, local=run_here(study, root / "local"), resumed=resumed)


def test_a_kill_an_outage_and_another_machine_change_no_score_and_leave_no_stray_file(runs, s3):
    ours, theirs = runs.resumed, runs.local
    assert [trial.scores for trial in ours.trials] == [trial.scores for trial in theirs.trials]
    assert ours.manifest.verdicts[0].comparisons == theirs.manifest.verdicts[0].comparisons
    assert len(ours.trials[1].nodes) > len(theirs.trials[1].nodes)  # it was cut off
    named = {name for training in ours.trainings.values() for name in (training.weights, training.optimizer) if name}
    named |= {result.outcomes for trial in ours.trials for result in trial.results.values()}
    stored = s3.names("run")
    assert {name for name in stored if name.startswith(("attempts", "driver", "."))} == named
    assert [trial.curve[-1].losses for trial in ours.trials if trial.curve] == [
        trial.curve[-1].losses for trial in theirs.trials if trial.curve
    ]
    assert b"made-up" not in s3.client.get_object(Bucket="lab", Key="run/study.json")["Body"].read()


def test_another_machine_reads_the_study_and_fetches_only_the_weights_that_it_needs(runs, tmp_path):
    with another_machine() as cache:

        def fetched_weights():
            return [path for path in cache.rglob("attempts/*/*.safetensors") if path.stat().st_size]

        status = cli("status", "s3://lab/run/", "--json").json()
        assert status["best_model"] == search.status(runs.local.folder)["best_model"]
        assert not fetched_weights()
        cli("export", RUN, "--out", tmp_path / "model")
        assert len(fetched_weights()) == 1
        assert "s3://lab/run has no trial 9" in cli("export", RUN, "--out", tmp_path / "x", "--trial", 9, status=2).err
    search.export(runs.local.folder, tmp_path / "local")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("model", "local")}) == 1


def test_the_report_and_registered_models_outlast_the_machines_that_made_them(runs, s3, tmp_path):
    def versions():
        with viewing([RUN], write_best) as view:
            found = view.store.client().search_model_versions()
        assert all(Path(unquote(each.source.removeprefix("file://")), "model.safetensors").exists() for each in found)
        return sorted(each.version for each in found)

    with another_machine():
        run_here(runs.study, RUN, "targets.far=s3://lab/data/far", views=True)
        cli("export", RUN, "--out", tmp_path / "first", "--register", "best")
        with another_machine():
            assert "cdcls ui s3://lab/run" in cli("status", RUN).out
            assert (Record.open(RUN).folder / "report.html").stat().st_size and "report/trials.csv" in s3.names("run")
            cli("export", RUN, "--out", tmp_path / "second", "--register", "best")
        index = s3.client.head_object(Bucket="lab", Key="run/registry/models.json")["ETag"]
        assert versions() == [1, 2]
        assert s3.client.head_object(Bucket="lab", Key="run/registry/models.json")["ETag"] == index


def test_a_study_starts_from_one_in_a_bucket(runs, toys, tmp_path):
    with another_machine(), without_ray():
        again = cli("train", RUN, "--trial", 0, "--out", "s3://lab/again")
        assert "from trial 0 of s3://lab/run" in again.err
        assert Record.open(Path("s3://lab/again")).manifest.study.chosen_by == ("s3://lab/run",)
        study = write_study(tmp_path / "s.yaml", toys, source=None, model="s3://lab/again", trial=None, space={})
        assert run_here(study, tmp_path / "out", kind="train").manifest.inherited_images


def test_a_copy_follows_a_study_that_replaces_its_own(runs, s3, tmp_path):
    replaced, shorter = Path(s3.upload(runs.local.folder, "replaced")), run_here(runs.study, tmp_path, reports=0)
    assert Record.open(replaced).trials == runs.local.trials
    for name in s3.names("replaced"):
        s3.client.delete_object(Bucket="lab", Key=f"replaced/{name}")
    s3.upload(shorter.folder, "replaced")
    assert Record.open(replaced, lenient=True).trials == shorter.trials != runs.local.trials


def test_one_driver_at_a_time_who_hears_of_a_drop_and_of_a_successor(runs, s3, monkeypatch):
    folder = Path("s3://lab/held")
    with another_machine():
        record = run_here(runs.study, folder, reports=0)
        with driver_lock(folder):
            with another_machine():
                assert has_driver(folder) and "asked to drop" in cli("drop", folder, "--trial", 0).err
                with pytest.raises(InputError, match=f"s3://lab/held is in use by process {os.getpid()}"):
                    driver_lock(folder).__enter__()
            assert [Watchdog(record).take_requests() for _ in range(2)] == [[0], []]

            def is_taken_over():
                s3.client.put_object(Bucket="lab", Key="held/driver.lease", Body=b"token elsewhere 7\n")
                return lock.lost_lease(record.folder)

            wait_for(is_taken_over)
            with pytest.raises(OSError, match="took it over"):
                record.save_manifest()
        assert has_driver(folder)
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
        with driver_lock(folder):
            record.save_manifest()
        assert not has_driver(folder)


def test_a_dataset_is_downloaded_once_and_follows_its_bucket(s3, toys):
    spec = DataSpec(path=s3.upload(toys.far, "data/é +%20"))
    first = open_dataset(spec)
    assert first.fingerprint == open_dataset(DataSpec(path=str(toys.far))).fingerprint
    changed = [os.stat(path).st_ctime_ns for path in first.paths]
    s3.client.delete_object(Bucket="lab", Key="data/é +%20/class0/c0_000.png")
    s3.client.put_object(Bucket="lab", Key="data/é +%20/../outside.png", Body=b"")
    assert [os.stat(path).st_ctime_ns for path in open_dataset(spec).paths] == changed[1:]
    assert not list(Path(first.paths[0]).parents[2].glob("outside*"))

    table = "path,label\nclass0/c0_001.png,a\nclass1/c1_001.png,b\n"
    s3.client.put_object(Bucket="lab", Key="data/é +%20/labels.csv", Body=table)
    with another_machine():
        assert open_dataset(DataSpec(path=f"{spec.path}/labels.csv")).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--out", "s3://absent/run"], "Create the bucket"),
        (["--out", "s3://lab/data"], "s3://lab/data exists and is not a study"),
        (["--out", "s3://key:made-up/secret@lab/run"], "no `..`, options or credentials"),
        (["--out", "https://key:made-up@host/run"], "is an address"),
        (["--out", "s3://lab/new", "--set", "source=s3://lab/data?secret_key=made-up"], "or credentials"),
        (["--out", "s3://lab/new", "--set", "source=s3://lab/absent"], "s3://lab/absent does not exist"),
    ],
)
def test_a_wrong_address_is_refused_and_no_credential_printed(runs, s3, arguments, said):
    with another_machine(), without_ray():
        error = cli("search", runs.study, *arguments, status=2).err
    assert said in error and "made-up" not in error and not s3.names("new")


def test_unknown_credentials_are_refused_at_once(runs):
    def admit(requests):  # so many, before moto checks credentials
        address = f"{os.environ['AWS_ENDPOINT_URL']}/moto-api/reset-auth"
        urllib.request.urlopen(urllib.request.Request(address, requests, {"Content-Type": "text/plain"})).close()

    admit(b"0")
    try:
        with another_machine():
            errors = [cli(*each, status=2).err for each in (["status", RUN], ["search", runs.study, "--out", RUN])]
    finally:
        admit(b"inf")
    assert all("s3://lab/run" in error and "AWS_PROFILE" in error and "made-up" not in error for error in errors)


def test_an_outage_that_lasts_is_an_error_and_no_write_is_taken_for_done(runs, s3, monkeypatch):
    record = Record.open(RUN)
    monkeypatch.setattr(bucket, "PATIENCE", -1)
    s3.tell("stop")
    try:
        with pytest.raises(OSError, match=r"s3://lab/run/study\.json .* nothing finished is lost"):
            record.save_manifest()
    finally:
        s3.tell("start")

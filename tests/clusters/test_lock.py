"""One driver per study, where the kernel's lock does not reach other machines."""

import errno
import os
import signal
import sys
import time

import pytest

from cdcls import InputError
from search.exporting import write_best
from search.record import driver_lock, has_driver, lock
from search.report.page import ReportRefresher
from search.tracking import Tracker
from tests.clusters.studies import held_trials, write_held_study
from tests.toys import ROOT, run_here, wait_for, write_study


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)


def leave_lease(folder, host, age=0):
    (folder / lock.LOCK_NAME).touch()
    (folder / lock.LEASE_NAME).write_text(f"token {host} 7\n")
    os.utime(folder / lock.LEASE_NAME, (time.time() - age,) * 2)


@pytest.mark.parametrize(
    ("host", "age", "alive"), [("elsewhere", 0, True), ("elsewhere", 61, False), (os.uname().nodename, 0, False)]
)
def test_only_a_fresh_lease_from_another_machine_counts(tmp_path, host, age, alive):
    leave_lease(tmp_path, host, age)
    assert has_driver(tmp_path) == alive


@pytest.mark.parametrize("age", [0, -3600])  # the second from a machine whose clock is ahead
def test_a_dead_drivers_lease_is_waited_out(tmp_path, short_leases, age):
    leave_lease(tmp_path, "elsewhere", age)
    started = time.monotonic()
    with driver_lock(tmp_path):
        assert 0.3 < time.monotonic() - started < 30
    assert not has_driver(tmp_path) and os.listdir(tmp_path) == [lock.LOCK_NAME]


def test_without_any_locks_the_lease_refuses_a_second_driver(tmp_path, monkeypatch):
    def unsupported(descriptor, mode):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    with driver_lock(tmp_path):
        assert has_driver(tmp_path)
        with pytest.raises(InputError, match=f"in use by process {os.getpid()}"), driver_lock(tmp_path):
            pass
        lock.confirm_lease(tmp_path)


def test_a_driver_with_a_successor_leaves_the_successors_lease(tmp_path):
    with driver_lock(tmp_path):
        leave_lease(tmp_path, "elsewhere")
        with pytest.raises(OSError, match="another cdcls command took it over"):
            lock.confirm_lease(tmp_path)
    assert has_driver(tmp_path)


@pytest.mark.parametrize("hurried", [False, True])
def test_a_driver_with_a_successor_leaves_the_report_and_mlflow_alone(toys, tmp_path, caplog, hurried):
    record = run_here(write_study(tmp_path / "s.yaml", toys), tmp_path / "out", reports=1)
    with driver_lock(record.folder):
        leave_lease(record.folder, "elsewhere")
        before = set(record.folder.iterdir())
        tracker, page = Tracker(record.folder, write_best), ReportRefresher(record.folder)
        tracker.start()
        page.finish(record, hurried=hurried)
        tracker.finish(hurried=hurried)
    assert set(record.folder.iterdir()) == before and "MLflow" not in caplog.text


def test_on_a_file_system_whose_locks_stay_on_one_node(hosts, toys, tmp_path):
    """Each host mounts the same folder through FUSE, which keeps `flock` to that mount, as GPFS keeps it to a node."""
    login, first, second = hosts
    gate, disk, environment = tmp_path / "gate", tmp_path / "disk", {"PYTHONPATH": ROOT}
    study = write_held_study(tmp_path / "study.yaml", toys, gate, {"resources.cpus": 2})
    search = f"{sys.executable} -m search search {study} --out /run/shared/out"
    disk.mkdir()
    for host in hosts:
        host.run(f"mkdir /run/shared; bindfs -o attr_timeout=0,entry_timeout=0 {disk} /run/shared")

    def state():
        return login.run(f"{sys.executable} -m search status /run/shared/out", environment=environment)

    with (tmp_path / "log").open("w") as log:
        driver = first.start(f"echo $$ >driver; exec {search}", environment=environment, stderr=log)
    wait_for(lambda: held_trials(disk / "out") or driver.poll() is not None)
    second.run("flock --nonblock /run/shared/out/driver.lock true")  # so that lock alone would admit it
    assert "on n1.lab.example" in second.run(search, environment=environment, status=2)
    assert "interrupted" not in state()

    first.run("kill -STOP $(cat driver)")
    gate.touch()
    assert "Waiting up to" in second.run(search, environment=environment)
    finished = {path: path.read_bytes() for path in disk.rglob("*") if path.is_file() and "mlflow" not in path.parts}
    driver.send_signal(signal.SIGCONT)  # to nsenter, which stopped with its child and now wakes it
    assert driver.wait(120) == 1 and "another cdcls command took it over" in (tmp_path / "log").read_text()
    assert {path: path.read_bytes() for path in finished} == finished and "finished" in state()

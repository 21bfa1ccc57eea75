"""deploy/slurm.sbatch on a real SLURM, whose nodes n1 and n2 have the host names n1.lab.example and n2.lab.example."""

import os
import sys
from pathlib import Path

import pytest

from search.record import Record
from tests.clusters.hosts import SYSTEM_PATH
from tests.clusters.manual import documented
from tests.clusters.studies import held_trials, hosts_of, write_held_study
from tests.toys import ROOT, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=cred_expire=10
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldLogFile={logs}/controller.log
SlurmdLogFile={logs}/%n.log
ReturnToService=2
NodeName=n[1-2] CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, login, folder):
        self.login, self.folder = login, folder
        self.environment = {
            "SLURM_CONF": folder / "slurm.conf",
            "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
            "PYTHONPATH": ROOT,
        }

    def __call__(self, command):
        return self.login.run(f"cd {self.folder}; {command}", environment=self.environment).strip()

    def submit(self, study, out):
        ours = {
            "deploy/": f"--gpus-per-node=0 --cpus-per-task=2 {ROOT}/deploy/",
            "paper --out runs/paper": f"{study} --out {out}",
        }
        assert self(documented("sbatch --nodes=2", ours)) == "Submitted batch job 1"

    def job(self, field):
        return self(f"squeue --states=all --noheader --Format={field}")

    def output(self):
        return (self.folder / "slurm-1.out").read_text()


@pytest.fixture
def slurm(hosts, tmp_path):
    login, *nodes = hosts
    slurm, key = Slurm(login, tmp_path), tmp_path / "munge.key"
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(logs=tmp_path))
    key.touch(0o600)
    key.write_bytes(os.urandom(64))
    for host in hosts:
        host.run(f"mkdir /run/munge; munged --force --key-file={key} --log-file=munge.log --seed-file=/run/seed")
    slurm("slurmctld")
    for node in nodes:
        node.run(f"slurmd -N {node.name}", environment=slurm.environment)
    wait_for(lambda: slurm("sinfo --noheader --states=idle --format=%D") == "2")
    return slurm


def test_a_search_uses_both_nodes_and_outlives_its_time_limit(slurm, hosts, toys, tmp_path):
    gate, out = tmp_path / "gate", tmp_path / "out"
    slurm.submit(write_held_study(tmp_path / "study.yaml", toys, gate, {"resources.cpus": 2, "search.trials": 3}), out)
    wait_for(lambda: len(held_trials(out)) == 2 or slurm.job("State") == "FAILED")
    held = held_trials(out)
    assert hosts_of(held) == ["n1.lab.example", "n2.lab.example"], slurm.output()
    assert len(Record.open(out).trials) == 3 + 2  # the controls, and no more than there are slots
    assert slurm("squeue --steps --noheader --Format=NumCPUs").split()[:2] == ["2", "2"]

    minutes_used = int(slurm.job("TimeUsed").partition(":")[0])
    slurm(f"scontrol update JobId=1 TimeLimit={minutes_used + 3}")  # so the warning is due
    wait_for(lambda: slurm.job("RestartCnt") == "1")
    assert Record.open(out).manifest.state == "interrupted"
    slurm("scontrol update JobId=1 TimeLimit=60")
    gate.touch()
    wait_for(lambda: slurm.job("State") in ("COMPLETED", "FAILED"), seconds=600)

    record = Record.open(out)
    assert (slurm.job("State"), record.manifest.state, len(record.manifest.launches)) == ("COMPLETED", "finished", 2)
    for before in held:
        after = record.trials[before.number]
        assert (after.state, len(after.curve), after.curve[0]) == ("complete", 3, before.curve[0])
    assert "Traceback" not in slurm.output()
    for node in hosts[1:]:
        wait_for(lambda node=node: node.run("ls /tmp | grep -e ray -e cdcls").split() == ["cdcls-cache-0"], seconds=60)
        assert "pixels" in node.run("ls /tmp/cdcls-cache-0") and "raylet" not in node.run("ps -e")
    assert not (hosts[0].home / ".cache/cdcls").exists() and not (hosts[0].home / ".ray").exists()


def test_a_node_on_which_ray_does_not_start_fails_the_job(slurm, hosts, tmp_path):
    hosts[2].run(f"mount -t tmpfs tmpfs {sys.prefix}")  # it lacks the environment
    slurm.submit("demo", tmp_path / "out")
    wait_for(lambda: slurm.job("State") == "FAILED")
    assert "Ray did not start on every node of `srun --exclude=n1`" in slurm.output()
    assert not (tmp_path / "out").exists()

"""deploy/lab.yaml, by a real `ray up` over sshd to two hosts."""

import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import cdcls
from search.record import Record, has_driver
from tests.clusters.hosts import SYSTEM_PATH
from tests.clusters.manual import documented, filled
from tests.clusters.studies import held_trials, hosts_of, write_held_study
from tests.toys import ROOT, wait_for

LAPTOP = {
    "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "false",  # pip reads this as: no isolation
}


def give_dependencies(node):
    """No package index is in reach, so the environment that `ray up` installs into already sees those of the tests."""
    folder = node.home / "cdcls/venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    script = Path(sys.executable).with_name("ray").read_text().partition("\n")[2]
    (folder / "bin/ray").write_text(f"#!{folder}/bin/python\n{script}")
    (folder / "bin/ray").chmod(0o755)


@pytest.fixture
def clone(hosts):
    """A copy of the project on the login machine, with deploy/lab.yaml filled in."""
    laptop, head, worker = hosts
    clone, key = laptop.home / "cdcls", laptop.home / "key"
    shutil.copytree(ROOT, clone, ignore=lambda folder, names: _not_for_the_wheel(Path(folder), names))
    laptop.run(f"ssh-keygen -t ed25519 -N '' -f {key}")
    for node in (head, worker):
        give_dependencies(node)
        node.run(
            "mkdir /run/sshd; ssh-keygen -t ed25519 -N '' -f /run/host-key; "
            f"$(which sshd) -f /dev/null -h /run/host-key -o AuthorizedKeysFile={key}.pub -o StrictModes=no "
            "-o SetEnv=PIP_NO_INDEX=1"
        )
    values = {"HEAD": head.address, "WORKERS": worker.address, "USER": "root", "KEY_FILE": key}
    lab = clone / "deploy/lab.yaml"
    lab.write_text(filled(lab.read_text(), {f"REPLACE_WITH_{name}": value for name, value in values.items()}))
    return clone


def _not_for_the_wheel(folder, names):
    wanted = {"cdcls", "search", "spaces", "deploy"}
    return [name for name in names if folder == ROOT and (folder / name).is_dir() and name not in wanted]


def test_from_ray_up_to_a_model_then_with_other_code_then_down_and_up(hosts, clone, toys, tmp_path):
    laptop, *nodes = hosts
    gate, out = tmp_path / "gate", tmp_path / "runs/paper"
    study = write_held_study(tmp_path / "study.yaml", toys, gate, {"resources.cpus": 2, "resources.gpus": "auto"})

    def command(fragment):
        ours = {"search paper": f"search {study}", "/mnt/shared": tmp_path}
        return f"cd {clone}; {documented(fragment, ours, 'Machines of your own')}"

    def run(fragment):
        return laptop.run(command(fragment), environment=LAPTOP)

    def search_on_both_nodes():
        run("--tmux")
        wait_for(lambda: len(held_trials(out)) == 2)
        assert hosts_of(held_trials(out)) == ["n1.lab.example", "n2.lab.example"]
        gate.touch()
        wait_for(lambda: not has_driver(out))
        assert "finished" in run("cdcls status")
        return Record.open(out).manifest.launches[-1]

    run("ray up")
    listed = re.findall(r"(?m)^(n\d)\.lab\.example .* (\w+)$", run("--dry-run"))
    assert listed == [("n1", "fit"), ("n2", "fit")] and not out.parent.exists()
    search_on_both_nodes()

    with (tmp_path / "ui").open("w") as log:
        ui = laptop.start(f"{command('--port-forward')}", environment=LAPTOP, stdout=log, stderr=subprocess.STDOUT)
    printed = wait_for(lambda: re.search(r"(http://127.0.0.1:5000)/\?(token=[\w-]+)#", (tmp_path / "ui").read_text()))
    experiments = f"{printed[1]}/api/2.0/mlflow/experiments/search?max_results=9&{printed[2]}"
    assert "cdcls paper" in laptop.run(f"curl -sS '{experiments}'")
    laptop.run("kill $(pgrep -x ssh)")
    ui.wait(60)

    run("cdcls export")
    run("rsync-down")
    assert cdcls.load(clone / "model")

    with (clone / "cdcls/hardware.py").open("a") as source:
        source.write("\n\ndescribe = lambda device: 'new code'\n")
    shutil.rmtree(out)
    gate.unlink()
    run("ray up")
    assert search_on_both_nodes().hardware == ["new code"]

    run("ray down")
    for node in nodes:
        wait_for(lambda node=node: "raylet" not in node.run("ps -e"))

    run("ray up")  # the head still believes that its worker runs
    wait_for(lambda: "raylet" in nodes[1].run("ps -e"))

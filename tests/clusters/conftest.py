import os
import shutil

import pytest

from tests.clusters.hosts import SYSTEM_PATH, sealed_hosts

PACKAGES = {  # Debian's, by a program of each
    "ip": "iproute2",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
    "tmux": "tmux",
    "curl": "curl",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "bindfs": "bindfs",
}


@pytest.fixture
def on_request():
    if not os.environ.get("TEST_CLUSTERS"):
        pytest.skip("runs in `make test-clusters`")


@pytest.fixture
def hosts(on_request, tmp_path, tmp_path_factory):
    """A login machine and two nodes."""
    if os.geteuid() != 0:
        pytest.fail("The test hosts need root.", pytrace=False)
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program, path=SYSTEM_PATH)]:
        pytest.fail(f"The test hosts need: apt-get install {' '.join(missing)}", pytrace=False)
    with sealed_hosts(tmp_path / "hosts", ["login", "n1", "n2"], tmp_path_factory.getbasetemp()) as hosts:
        yield hosts

"""Test hosts on this machine, joined by a network that has no way out.

Each has its own network, processes, name, /tmp, /run and home, so `ray stop` on one ends nothing elsewhere. All see
the rest of this machine's files. They end with the process that made them, however that ends.
"""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.toys import ROOT

DOMAIN = "lab.example"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ["--net", "--pid", "--uts", "--mount"]
_BOOT = """
set -eu
hostname {name}
ip link set lo up
mount --bind {folder}/hosts /etc/hosts
mount --bind {folder}/passwd /etc/passwd
mount -t tmpfs tmpfs /run
mkdir /run/outer && mount --rbind /tmp /run/outer
mkdir -m 1777 {folder}/tmp && mount --bind {folder}/tmp /tmp
for kept in {kept}; do
    mkdir -p "/tmp/$kept" && mount --rbind "/run/outer/$kept" "/tmp/$kept"
done
echo up
read
"""


class Host:
    def __init__(self, name, address, folder, init):
        self.name, self.address, self.folder, self.home, self.init = name, address, folder, folder / "home", init
        self.started = []

    def start(self, script, *, environment=None, **options):
        """Nothing of this process's environment goes with it."""
        variables = {"PATH": SYSTEM_PATH, "HOME": self.home, "USER": "root", "LANG": "C.UTF-8"} | (environment or {})
        settings = [f"{name}={value}" for name, value in variables.items()]
        enter = ["nsenter", f"--target={self.init}", *_NAMESPACES, "env", "-i", f"--chdir={self.home}", *settings]
        process = subprocess.Popen([*enter, "bash", "-ec", script], stdin=subprocess.DEVNULL, text=True, **options)
        self.started.append(process)
        return process

    def run(self, script, *, environment=None, status=0):
        """Returns all that it printed. That goes through a file, since a daemon would keep a pipe open."""
        with (self.folder / "output").open("w+", errors="replace") as output:
            ended = self.start(script, environment=environment, stdout=output, stderr=output).wait(900)
            printed = (self.folder / "output").read_text(errors="replace")
        (self.folder / "output").unlink()
        assert ended == status, f"{self.name}: {script}\n{printed[-6000:]}"
        return printed


@contextmanager
def sealed_hosts(folder, names, visible):
    """The first is also the others' switch. `visible` is a folder that all see, even if it lies in /tmp."""
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
    table = "".join(f"{address} {name}.{DOMAIN} {name}\n" for name, address in addresses.items())
    needed = [Path(path).resolve() for path in (visible, ROOT, sys.prefix, sys.base_prefix)]
    kept = [str(path.relative_to("/tmp")) for path in needed if path.is_relative_to("/tmp")]
    with ExitStack() as stack:
        switch, *others = hosts = [
            stack.enter_context(_booted(name, address, folder / name, table, kept))
            for name, address in addresses.items()
        ]
        switch.run("ip link add eth0 type bridge")
        for host in others:
            # Made from outside the switch's process namespace, where the host's process has a number.
            cable = f"ip link add to-{host.name} master eth0 up type veth peer name eth0 netns {host.init}"
            subprocess.run(["nsenter", f"--target={switch.init}", "--net", *cable.split()], check=True)
        for host in hosts:
            routes = host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; ip route")
            assert [line.split()[0] for line in routes.splitlines()] == ["192.0.2.0/24"]
        yield hosts


@contextmanager
def _booted(name, address, folder, table, kept):
    (folder / "home").mkdir(parents=True)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{table}")
    root = f"root:*:0:0::{folder}/home:/bin/bash"
    (folder / "passwd").write_text(re.sub("(?m)^root:.*", root, Path("/etc/passwd").read_text()))
    boot = _BOOT.format(name=f"{name}.{DOMAIN}", folder=shlex.quote(str(folder)), kept=shlex.join(kept))
    command = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "--kill-child", "bash", "-c", boot]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as outer:
        assert outer.stdout.readline() == "up\n", f"{name} did not boot"
        (init,) = psutil.Process(outer.pid).children()
        host = Host(name, address, folder, init.pid)
        try:
            yield host
        finally:
            for process in host.started:  # one that is suspended would keep the host from ending
                process.kill()
                process.wait()

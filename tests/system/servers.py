"""Real servers on loopback, each of which ends with its `with` block."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.toys import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def listening(port, arguments, **options):
    """Run a program, and wait until it takes connections."""

    def answers():
        assert process.poll() is None, f"{arguments} has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(list(map(str, arguments)), **options) as process:
        try:
            wait_for(answers)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


@contextmanager
def postgresql():
    """The address of an empty database."""
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *filter(None, [shutil.which("initdb")])]
    if not found:
        pytest.skip("needs PostgreSQL's server: apt-get install postgresql")
    pytest.importorskip("psycopg2", reason="needs PostgreSQL's driver: pip install psycopg2-binary")
    programs, port = Path(found[0]).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # as whom PostgreSQL does not run
            options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        create = [programs / "initdb", folder, "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run(create, check=True, **options)
        server = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder, "-F"]
        with listening(port, server, **options) as process:
            ready = [
                programs / "pg_isready",
                "-q",
                "-h",
                "127.0.0.1",
                "-p",
                str(port),
                "-U",
                "tester",
                "-d",
                "postgres",
            ]
            wait_for(lambda: subprocess.run(ready).returncode == 0)
            try:
                yield f"postgresql+psycopg2://tester@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGINT)  # its fast shutdown, which frees its shared memory
                process.wait(60)


@contextmanager
def mlflow_command(folder, *arguments, **environment):
    """The address of `mlflow server` or `mlflow models serve`."""
    port = free_port()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | environment
    command = [sys.executable, "-m", "mlflow", *arguments, "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    with listening(port, command, cwd=folder, env=environment):
        yield f"http://127.0.0.1:{port}"

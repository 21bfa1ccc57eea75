"""`ray start` for a machine that others use too. The node lasts as long as this process, and leaves nothing behind.

    python -m search.runner.node (--head | --address=HOST:PORT) [other options of `ray start`]

Its only output is the cluster's address, once the node is up. All else goes to standard error.
"""

import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

from search.runner import janitor
from search.runner.ray_defaults import OBJECT_STORE_BYTES, QUIET_RAY, without_dashboard


def serve(options: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    folder = janitor.new_folder()
    try:
        os.environ |= QUIET_RAY | {janitor.MARK: folder}
        _start([*options, f"--temp-dir={folder}", f"--object-store-memory={OBJECT_STORE_BYTES}"])
        print(Path(folder, "ray_current_cluster").read_text(), flush=True)
        signal.pause()
    finally:
        janitor.clear_up(folder)


def _start(options: list[str]) -> None:
    from ray.scripts.scripts import start

    ports = ["min-worker-port", "max-worker-port", "dashboard-agent-listen-port"]
    if "--head" in options:
        ports.append("port")
    any_free = [f"--{port}=0" for port in ports]  # another job's Ray may hold the usual ones
    with redirect_stdout(sys.stderr), without_dashboard():
        start([*options, *any_free], standalone_mode=False)


if __name__ == "__main__":
    serve(sys.argv[1:])

"""Waits for the driver to end, then ends what is left of its local Ray and removes Ray's folder.

Ray's agents would otherwise outlive a killed driver by half a minute or more. Only processes that inherited
this driver's mark, or that name its folder, are touched.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress

import psutil

MARK = "CDCLS_RAY_FOLDER"


def new_folder() -> str:
    """Make a folder for Ray's temporary files. Its default is one folder for all of a machine's users."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    short_enough = len(parent) < 25 and os.path.isdir(parent)  # for the paths of Ray's sockets
    return tempfile.mkdtemp(prefix="cdcls-", dir=parent if short_enough else "/tmp")


def marks(folder: str) -> dict[str, str]:
    """The environment for Ray's processes. They rename themselves, which erases the mark unless SPT_NOENV is set."""
    return {MARK: folder, "SPT_NOENV": "1"}


def clear_up(folder: str) -> None:
    for _ in range(3):  # a process that is starting may start another
        ours = [
            process
            for process in psutil.process_iter(["cmdline", "environ"])
            if process.pid not in (os.getpid(), os.getppid())
            and (
                (process.info["environ"] or {}).get(MARK) == folder
                or any(f"={folder}/session_" in part for part in process.info["cmdline"] or ())
            )
        ]
        if not ours:
            break
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()  # returns when the driver closes the pipe, or dies
    clear_up(sys.argv[1])

"""Loss terms that misbehave, for the tests of faults."""

import errno
import os
import time
from pathlib import Path


def counting_workers(step, folder):
    """Each worker leaves a file in the folder, and the second one dies."""
    if not (mine := Path(folder, str(os.getpid()))).exists():
        mine.touch()
        if len(os.listdir(folder)) == 2:
            os.kill(os.getpid(), 9)
    time.sleep(0.1)
    return step.features.sum() * 0


def faulty(step, fault="none", marker=""):
    if fault == "bug":
        raise KeyError("a bug in the term")
    if fault == "full" and not Path(marker).exists():
        raise OSError(errno.ENOSPC, "No space left on device")
    if fault == "until mended" and not Path(marker).exists():
        raise RuntimeError("not mended yet")
    if fault == "die once" and step.epoch == 2 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), 9)
    while fault == "hold" and step.epoch == 2 and not Path(marker).exists():
        time.sleep(0.05)
    return step.features.sum() * (float("nan") if fault == "nan" else 0)

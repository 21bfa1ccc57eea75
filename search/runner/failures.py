"""Telling a trial's errors, which fail that trial, from a machine's, after which it is retried elsewhere."""

import re
import traceback
from collections.abc import Set
from pathlib import Path

from cdcls import hardware
from cdcls.errors import InputError, WrongReturnError, is_full_disk
from search.schedule.jobs import Failed

_OF_THE_GPU = re.compile(r"CUDA (driver )?error|\bECC\b|CUBLAS_STATUS|CUDNN_STATUS|HIP error")


def failure_report(error: BaseException, own_modules: Set[str], *, in_training: bool) -> Failed:
    """The trial's report. For a fault of the machine, this raises an `OSError` or an `InputError` instead."""
    if isinstance(error, FloatingPointError):
        return Failed(reason=str(error), cause="diverged", in_training=in_training)
    if isinstance(error, WrongReturnError):
        return Failed(reason=str(error), in_training=in_training)
    last = traceback.extract_tb(error.__traceback__)[-1]
    reason = f"{type(error).__name__}: {str(error)[:500]} ({Path(last.filename).name}, line {last.lineno})"
    if hardware.is_out_of_memory(error):
        return Failed(reason=reason, in_training=in_training, out_of_memory=True)

    # A device-side assertion is a bug in the trial, such as an index out of range.
    if _OF_THE_GPU.search(str(error)) and "device-side assert" not in str(error):
        raise gpu_fault(error)
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if is_full_disk(error) or (isinstance(error, OSError | InputError) and not modules & own_modules):
        raise error
    return Failed(reason=reason, in_training=in_training)


def gpu_fault(error: BaseException) -> OSError:
    first_line = str(error).partition("\n")[0]
    return OSError(
        f"The GPU failed ({first_line}). Nothing finished is lost. If it fails again, check it with nvidia-smi"
    )

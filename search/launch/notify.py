"""Running the user's `notify` command when a study has finished or failed."""

import json
import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from search.record import Record
from search.results.status import status_of

log = logging.getLogger(__name__)

PATIENCE = 300  # seconds; the machines may be rented


@contextmanager
def notifying(command: str, record: Record) -> Iterator[None]:
    """Run the command after the body, unless a signal or `search.time` has only paused the study."""
    try:
        yield
    except Exception as error:  # after a full disk, say, the record still says `interrupted`
        _run(command, status_of(record) | {"state": "failed", "error": str(error)})
        raise
    if record.manifest.state == "finished":
        _run(command, status_of(record))


def _run(command: str, status: dict[str, object]) -> None:
    """The command is not quoted in a warning, since it may hold a token. It prints to standard error."""
    try:
        ended = subprocess.run(command, shell=True, input=json.dumps(status).encode(), stdout=2, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        log.warning("The `notify` command was stopped after %d s. Have it start long work in the background.", PATIENCE)
    else:
        if ended.returncode:
            log.warning("The `notify` command ended with status %d. The study is not affected.", ended.returncode)

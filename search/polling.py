"""The background thread on which MLflow, the report and the lease are kept up to date."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Poller(threading.Thread):
    """Calls `poll` every `interval` seconds until `stopping` is set, and then `last_poll`.

    An error in either is only logged: the study must go on, and the next call tries again.
    """

    def __init__(
        self, name: str, interval: float, poll: Callable[[], None], last_poll: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.interval, self.poll, self.last_poll = interval, poll, last_poll
        self.stopping = threading.Event()

    def run(self) -> None:
        while not self.stopping.wait(self.interval):
            self._call(self.poll)
        if self.last_poll:
            self._call(self.last_poll)

    def stop(self, timeout: float | None = None) -> None:
        self.stopping.set()
        if self.is_alive():
            self.join(timeout)

    def _call(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            log.debug("The %s thread will try again after %r", self.name, error)

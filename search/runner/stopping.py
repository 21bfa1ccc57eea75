"""When a launch should end early: on a signal, or at `search.time`."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Stop:
    def __init__(self, seconds: float | None) -> None:
        self.launched = time.time()
        self.deadline = time.monotonic() + seconds if seconds else None
        self.signalled = False

    def __call__(self) -> bool:
        return self.signalled or (self.deadline is not None and time.monotonic() > self.deadline)

    @contextmanager
    def on_signals(self, *, at_once: bool) -> Iterator[None]:
        """Handle signals in the body. One raises `KeyboardInterrupt` if `at_once`, or if it is a second Ctrl-C."""

        def handle(number: int, frame: FrameType | None) -> None:
            impatient = self.signalled and number == signal.SIGINT
            self.signalled = True
            if at_once or impatient:
                raise KeyboardInterrupt

        main = threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP, and means it.
        wanted = [n for n in _SIGNALS if main and (n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN)]
        previous = {number: signal.signal(number, handle) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

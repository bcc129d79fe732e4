"""The limit on a client's time.

A node interrupts its own client, which keeps the worker free for the next. Only a client that
cannot be interrupted is given up on from outside, a little later.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

GRACE_SECONDS = 30.0
"""Also covers a worker's opening of the data, which is no part of a client's time."""


class ClientTimeout(BaseException):
    """Not an Exception, so that the client's own code does not catch it."""


def too_slow(timeout: float) -> str:
    return f"no answer within timeout={timeout:g} s"


@contextmanager
def within(timeout: float, spent: float = 0.0) -> Iterator[None]:
    """Interrupt the block where signals allow it. Elsewhere, refuse its result afterwards."""

    def interrupt(*_: object) -> None:
        raise ClientTimeout(too_slow(timeout))

    started = time.monotonic() - spent
    if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGALRM, interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, max(1e-3, timeout - spent))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
    else:
        yield
    if time.monotonic() - started > timeout:
        interrupt()

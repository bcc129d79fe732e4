"""Clients in this process, one after another. It never imports Ray."""

import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedpeel.engines.local import LocalGrid, warm_up
from fedpeel.federation import wire
from fedpeel.federation.courier import too_slow


class InlineGrid(LocalGrid):
    """A message is handled when its reply is asked for, so only one reply is ever in memory."""

    def __init__(self, app: ClientApp, timeout: float | None = None) -> None:
        self._app, self._timeout = app, timeout
        self._waiting: dict[str, Message] = {}
        if timeout is not None:
            warm_up()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self.handle(self._waiting.pop(message_id)) for message_id in message_ids]

    def handle(self, message: Message) -> Message:
        if self._timeout is None:
            return self._app(message, wire.local_context())
        try:
            with _within(self._timeout):
                return self._app(message, wire.local_context())
        except _Overdue:
            return wire.error_reply(message, wire.TIMED_OUT, too_slow(self._timeout))


class _Overdue(BaseException):
    """Not an Exception, so that the client's own code does not catch it."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Interrupt the block where signals allow it. Elsewhere, refuse its result afterwards."""

    def interrupt(*_: object) -> None:
        raise _Overdue

    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        started = time.monotonic()
        yield
        if time.monotonic() - started > seconds:
            raise _Overdue
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)

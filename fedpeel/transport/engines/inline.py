"""Clients in this process. It never imports Ray."""

import uuid
from collections.abc import Iterable

from flwr.app import Message

from fedpeel.transport import flower
from fedpeel.transport.engines.interface import EngineApp
from fedpeel.transport.engines.local import LocalGrid
from fedpeel.transport.messages import TrainRequest


class InlineGrid(LocalGrid):
    """A Grid that handles a message when its reply is asked for, so one reply is in memory.

    A GPU begins to train the next few clients meanwhile, each on a stream of its own.
    """

    in_process = True

    def __init__(self, app: EngineApp) -> None:
        self._app = app
        self._waiting: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        for message in self._waiting.values():
            ours = message.ours if isinstance(message, flower.DirectMessage) else None
            if not (ours and isinstance(ours.header, TrainRequest) and self._app.begin(ours)):
                break
        return [self.handle(self._waiting.pop(message_id)) for message_id in message_ids]

    def handle(self, message: Message) -> Message:
        return self._app(message, flower.local_context())

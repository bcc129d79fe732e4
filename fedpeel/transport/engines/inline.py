"""Clients in this process. It never imports Ray."""

import uuid
from collections.abc import Iterable

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedpeel.client import handlers
from fedpeel.transport import flower
from fedpeel.transport.engines.local import LocalGrid
from fedpeel.transport.messages import TRAIN, Request


class InlineGrid(LocalGrid):
    """A message is handled when its reply is asked for, so only one reply is ever in memory.

    A GPU begins to train the next few clients meanwhile, each on a stream of its own.
    """

    in_process = True

    def __init__(self, app: ClientApp) -> None:
        self._app = app
        self._waiting: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        for message in self._waiting.values():
            trains = isinstance(message, flower.DirectMessage) and (
                message.metadata.message_type == TRAIN
            )
            if not (trains and handlers.train_ahead(flower.read(message, Request))):
                break
        return [self.handle(self._waiting.pop(message_id)) for message_id in message_ids]

    def handle(self, message: Message) -> Message:
        return self._app(message, flower.local_context())

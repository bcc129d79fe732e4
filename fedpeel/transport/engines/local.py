"""What both of our Grids have in common."""

from collections.abc import Iterable
from typing import Any, NoReturn

from flwr.app import Message
from flwr.serverapp import Grid

from fedpeel.transport import flower


class LocalGrid(Grid):
    """One node that serves every client, and itself gives up on one that is overdue."""

    enforces_timeout = True
    has_sites = False
    passes_tensors = True

    def get_node_ids(self) -> list[int]:
        return [flower.LOCAL_NODE]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        replies: list[Message] = []
        for message_id in list(self.push_messages(messages)):
            while not (reply := list(self.pull_messages([message_id]))):
                continue  # pulling blocks for a while
            replies += reply
        return replies

    @property
    def run(self) -> NoReturn:
        raise NotImplementedError("only a SuperLink keeps a record of the run")

    def set_run(self, run: Any) -> NoReturn:
        raise NotImplementedError("only a SuperLink keeps a record of the run")

    def create_message(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Flower has deprecated this: call Message() instead")

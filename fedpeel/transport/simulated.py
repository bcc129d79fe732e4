"""Delivering messages to simulated clients on any Grid, with the replies in their order."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedpeel.errors import RunError
from fedpeel.randomness import seeded
from fedpeel.transport import flower, timeout
from fedpeel.transport.messages import Message, Progress, Reply, Request, failed

_POLL_SECONDS = 0.02
_NODE_SECONDS = 120


@dataclass(frozen=True)
class SimulatedTransport:
    grid: Grid
    timeout: float
    progress: Progress
    server_draws: bool = True
    """Whether the server may draw random numbers between two replies."""

    def deliver(
        self, kind: str, messages: Sequence[Message[Request]], activity: str
    ) -> Iterator[Message[Reply]]:
        """Send at once, and yield a reply for each. Early ones wait in the Grid.

        In simulation any node can serve any client.
        """
        nodes = await_nodes(self.grid, 1, self.progress)
        requests = flower.requests(self.grid, kind, zip(itertools.cycle(nodes), messages))
        with self._own_randomness():
            ids = list(self.grid.push_messages(requests))
        if len(ids) != len(messages):
            raise RunError(
                "Flower's runtime refused a message. Its SuperLink's log says why.",
                code="server.message-refused",
            )
        return self._collect(ids, [message.header.client for message in messages], activity)

    def _collect(self, ids: list[str], names: list[str], activity: str) -> Iterator[Message[Reply]]:
        for done, (message_id, name) in enumerate(zip(ids, names, strict=True)):
            self.progress.progress(activity, done, len(ids))
            with self._own_randomness():
                reply = self._await(message_id, f"{name or 'a node'} ({activity})")
            yield reply

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Return a context in which inline clients cannot draw from the server's generators."""
        shared = self.server_draws and getattr(self.grid, "in_process", False)
        return seeded("clients") if shared else nullcontext()

    def _await(self, message_id: str, awaited: str) -> Message[Reply]:
        # Simulated clients queue for workers, so the clock starts when a client's turn has come.
        # Our own grids know that moment exactly, and can stop a worker too.
        grid_keeps_time = getattr(self.grid, "enforces_timeout", False)
        started = time.monotonic()
        while not (replies := list(self.grid.pull_messages([message_id]))):
            waited = time.monotonic() - started
            if waited > self.timeout + timeout.GRACE_SECONDS and not grid_keeps_time:
                return failed("timeout", timeout.too_slow(self.timeout))
            self.progress.waiting(awaited, waited, self.timeout)
            time.sleep(0 if grid_keeps_time else _POLL_SECONDS)
        return flower.read_reply(replies[0])


def await_nodes(grid: Grid, count: int, progress: Progress) -> list[int]:
    """Wait until `count` nodes have registered, and return their ids."""
    started = time.monotonic()
    while len(nodes := sorted(grid.get_node_ids())) < count:
        waited = time.monotonic() - started
        if waited > _NODE_SECONDS:
            raise RunError(
                f"{len(nodes)} of {count} SuperNodes joined in {_NODE_SECONDS} s. "
                "Start the others.",
                code="federation.too-few-sites",
            )
        progress.waiting("SuperNodes", waited, _NODE_SECONDS)
        time.sleep(_POLL_SECONDS if count == 1 else 1)
    return nodes

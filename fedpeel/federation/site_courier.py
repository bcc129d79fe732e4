"""Letters to sites, any of which may be slow, gone, or back under another address."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

from flwr.app import Message
from flwr.serverapp import Grid

from fedpeel.errors import describe
from fedpeel.federation import deadline, wire
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.report.display import Display

_POLL_SECONDS = 1.0  # each poll costs the SuperLink a request
_POLLS_A_CHECK = 10
_RESTARTED = "its node restarted before it answered"


class SiteCourier:
    """All sites work at once, so one deadline covers an exchange."""

    def __init__(
        self, grid: Grid, timeout: float, display: Display, nodes: Mapping[str, int] | None = None
    ) -> None:
        self.display, self._grid, self._timeout = display, grid, timeout
        self._nodes = dict(nodes or {})
        self._asked = set(self._nodes.values())

    def deliver(
        self, kind: str, letters: Sequence[Letter[Request]], activity: str
    ) -> Iterator[Letter[Reply]]:
        online = set(self._grid.get_node_ids())
        if letters and not online.issuperset(self._nodes.values()):
            self._meet_newcomers(online, letters[0].header)
        nodes = [self._nodes[letter.header.client] for letter in letters]
        replies = self.post(kind, letters, [at if at in online else None for at in nodes], activity)
        return map(_as_the_sites_own, replies)

    def post(
        self,
        kind: str,
        letters: Sequence[Letter[Request]],
        nodes: Sequence[int | None],
        activity: str,
    ) -> Iterator[Letter[Reply]]:
        """Send at once, and yield a reply for each letter."""
        started = time.monotonic()
        reachable = [(node, letter) for node, letter in zip(nodes, letters, strict=True) if node]
        messages = iter(wire.requests(self._grid, kind, reachable, self._timeout))
        activated, limit = self._activations(), started + self._timeout
        awaited = [self._send(next(messages) if node else None, activated, limit) for node in nodes]
        names = [f"{letter.header.client or 'a site'} ({activity})" for letter in letters]
        return (self._await(awaited.pop(0), name, started) for name in names)

    def _send(
        self, message: Message | None, activated: Mapping[int, str], limit: float
    ) -> Future[Letter[Reply]]:
        answer: Future[Letter[Reply]] = Future()
        ids = list(filter(None, self._grid.push_messages([message]))) if message else []
        node = message.metadata.dst_node_id if message else 0

        def pull() -> Letter[Reply]:
            for poll in itertools.takewhile(lambda _: time.monotonic() < limit, itertools.count()):
                # Flower reports a dead node only to a pull that falls before its restart.
                since = self._activations().get(node) if poll % _POLLS_A_CHECK == 1 else None
                for reply in self._grid.pull_messages(ids):
                    return wire.read_reply(reply, from_site=True)
                if since and since != activated.get(node, since):
                    return _failed(Failure(kind="crashed", message=_RESTARTED))
                time.sleep(_POLL_SECONDS)
            return self._overdue()

        if ids:
            # A pull blocks for minutes on the reply of a node that died while it was uploading.
            threading.Thread(target=_settle, args=(answer, pull), daemon=True).start()
        else:
            answer.set_result(_failed(Failure(kind="offline", message="its node is not connected")))
        return answer

    def _await(self, answer: Future[Letter[Reply]], name: str, started: float) -> Letter[Reply]:
        while not answer.done() and (waited := time.monotonic() - started) < self._timeout:
            self.display.waiting(name, waited, self._timeout)
            with suppress(TimeoutError):
                answer.result(min(1, self._timeout - waited))
        return answer.result() if answer.done() else self._overdue()

    def _activations(self) -> dict[int, str]:
        """When each connected node last came online."""
        return {node.node_id: node.last_activated_at for node in self._grid.get_nodes()}

    def _overdue(self) -> Letter[Reply]:
        return _failed(Failure(kind="timeout", message=deadline.too_slow(self._timeout)))

    def _meet_newcomers(self, online: set[int], like: Request) -> None:
        """Without node authentication, a site that restarts has a new address."""
        nodes = sorted(online - self._asked)
        self._asked.update(nodes)
        letters = [Letter(Request(setup=like.setup))] * len(nodes)
        for node, reply in zip(
            nodes, self.post(wire.INTRODUCE, letters, nodes, "joining"), strict=True
        ):
            if (told := reply.header.introduction) is None:
                continue
            if self._nodes.get(told.holding.name, node) not in online:
                self._nodes[told.holding.name] = node


def _settle(answer: Future[Letter[Reply]], pull: Callable[[], Letter[Reply]]) -> None:
    try:
        answer.set_result(pull())
    except Exception as error:
        answer.set_result(_failed(Failure(kind="crashed", message=describe(error)[:400])))


def _failed(failure: Failure) -> Letter[Reply]:
    return Letter(Reply(failure=failure))


def _as_the_sites_own(reply: Letter[Reply]) -> Letter[Reply]:
    """What would stop a simulation, such as a full disk, only leaves one site out."""
    failure = reply.header.failure
    if failure and failure.kind in ("input", "fatal"):
        return _failed(failure.model_copy(update={"kind": "error"}))
    return Letter(reply.header, reply.payload, reply.counts)

"""Asking the connected nodes which sites they are, and checking each name against its key."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from flwr.serverapp import Grid

from fedpeel.errors import InputError, RunError
from fedpeel.text import listed
from fedpeel.transport.deployed import DeployedTransport
from fedpeel.transport.enrolment import ENROL_AGAIN
from fedpeel.transport.messages import (
    REGISTER,
    Failure,
    Message,
    Progress,
    RegisterReply,
    Request,
    typed,
)
from fedpeel.transport.population import Registration, tokenizer_digest

LOADING_SECONDS = 6 * 3600  # a first run decodes all the data
_WAITING_SECONDS = 120
_NAMELESS = "A site without a name"


class Registrar:
    """Collects the sites' registrations. If `only` names any sites, it ignores all others."""

    def __init__(
        self,
        grid: Grid,
        request: Message[Request],
        progress: Progress,
        only: Collection[str] = (),
    ) -> None:
        self._transport = DeployedTransport(grid, LOADING_SECONDS, progress)
        self._request, self._only = request, only
        self._asked: set[tuple[int, str]] = set()
        self.sites: dict[str, Registration] = {}
        self.nodes: dict[str, int] = {}
        self.failures: dict[str, Failure] = {}
        self.unbound: set[str] = set()
        """The sites that have named themselves, because the SuperLink authenticates no node."""

    def wait_for(self, names: Sequence[str], count: int) -> None:
        """Wait for sites to connect, and ask them to register.

        It is an error if fewer than `count` connect in time. The sites in `names` are awaited for
        the same time, but may stay away.
        """
        started = time.monotonic()
        while len(connected := self._transport.enrolled()) < count:
            if not self._pause(started, f"{count - len(connected)} more of {count} sites"):
                there = listed(sorted(name or _NAMELESS for name in connected.values()), 20)
                raise RunError(
                    f"{len(connected)} of {count} sites connected in {_WAITING_SECONDS} s"
                    f"{f' ({there})' if there else ''}. `fedpeel status` shows them all.",
                    code="federation.too-few-sites",
                )
        self.ask()
        while missing := [name for name in names if not self._has_answered(name)]:
            if not self._pause(started, listed(missing)):
                return
            self.ask()

    def ask(self, but: Collection[str] = ()) -> None:
        """Ask each node that has not been asked since it connected, except the sites in `but`."""
        enrolled, since = self._transport.enrolled(), self._transport.activations()
        nodes = [
            node
            for node, name in sorted(enrolled.items())
            if (node, since.get(node)) not in self._asked and name not in but
            if not (name and self._only) or name in self._only
        ]
        self._asked.update((node, since.get(node, "")) for node in nodes)
        requests = [
            replace(self._request, header=self._request.header.model_copy(update={"client": name}))
            for name in map(enrolled.get, nodes)
        ]
        replies = self._transport.send_to(REGISTER, requests, nodes, "loading the data")
        for node, reply in zip(nodes, replies, strict=True):
            self._note(node, enrolled, typed(reply, RegisterReply).header)

    def forget(self) -> None:
        """Drop the answers, but remember which nodes have been asked."""
        self.sites, self.nodes, self.failures = {}, {}, {}

    def _note(self, node: int, enrolled: dict[int, str], reply: RegisterReply) -> None:
        told, bound = reply.registration, enrolled[node]
        claimed = told.info.name if told else reply.site
        name = bound or claimed or _NAMELESS
        if self._only and name not in self._only:
            return
        if not bound and any(enrolled.values()):
            # Other nodes have names, so the SuperLink authenticates, and this key lacks its name.
            name = _NAMELESS if name in enrolled.values() else name
            message = f"Its key is registered without a name. {ENROL_AGAIN}"
            code = "federation.key-without-name"
            self.failures[name] = Failure(kind="refused", message=message, code=code)
        elif claimed and claimed != name:
            message = f"It calls itself {claimed}, but its key is {name}'s. Correct its `name`."
            self.failures[name] = Failure(
                kind="refused", message=message, code="federation.name-conflict"
            )
        elif told is None:
            self.failures[name] = reply.failure or Failure(kind="error", message="It said nothing.")
        elif self.nodes.get(name, node) != node and self.nodes[name] in enrolled:
            raise InputError(
                f"Two sites are named {name}. Change one's `name`.",
                code="federation.name-conflict",
            )
        else:
            self.sites[name], self.nodes[name] = self._with_tokenizer(told), node
            self.failures.pop(name, None)
            if not bound:
                self.unbound.add(name)

    def _with_tokenizer(self, told: Registration) -> Registration:
        """Return the registration with the server's tokenizer in place of its digest."""
        sent = self._request.header.setup.tokenizer
        if not sent or told.preparation.tokenizer != tokenizer_digest(sent):
            return told
        preparation = told.preparation.model_copy(update={"tokenizer": sent})
        return told.model_copy(update={"preparation": preparation})

    def _has_answered(self, name: str) -> bool:
        """Return whether a site has given a final answer. One that crashed may still come back."""
        if name in self.sites:
            return True
        return name in self.failures and self.failures[name].kind != "crashed"

    def _pause(self, started: float, awaited: str) -> bool:
        """Wait a second and return True, or return False if the time for waiting is over."""
        if (waited := time.monotonic() - started) >= _WAITING_SECONDS:
            return False
        self._transport.progress.waiting(awaited, waited, _WAITING_SECONDS)
        time.sleep(1)
        return True

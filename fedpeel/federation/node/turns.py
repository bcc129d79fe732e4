"""A client's turn on a worker: its slot, its limits, and the states that it reads and leaves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from fedpeel.federation.deadline import within
from fedpeel.federation.node.failures import Handler
from fedpeel.federation.node.opening import site_for
from fedpeel.federation.node.premises import tidy
from fedpeel.federation.node.slots import Slot
from fedpeel.federation.protocol import Letter, Reply, Request
from fedpeel.randomness import seeded
from fedpeel.runs.store import Store
from fedpeel.training.client import Client
from fedpeel.training.determinism import deterministic_kernels
from fedpeel.training.hardware import pinned_threads
from fedpeel.training.replay import CaptureError
from fedpeel.trees import Tree, copied


def on_site(handler: Handler) -> Handler:
    """Shelve the states that came with the letter, and send back those that have no home here."""

    def handle(letter: Letter[Request]) -> Letter[Reply]:
        request = letter.header
        site = site_for(request.setup, letter.premises)
        if site.deployed and request.hook and not request.continues:
            tidy(site.folder, request)
        site.folder.take_client_files(letter.files)
        try:
            reply = handler(letter)
        except CaptureError as error:
            site.policy.disable(str(error))
            reply = handler(letter)
        if site.deployed:
            site.folder.clients.sync()
        if request.setup.folder:
            return reply
        named = {reply.header.state, reply.header.set_aside, *reply.header.export}
        files = site.folder.client_files(named)
        site.folder.clients.sweep()
        site.folder.scratch.sweep()
        return replace(reply, files=files)

    return handle


class Turn:
    """All work on one request. It may pause while a GPU trains, so that others can begin."""

    def __init__(self, letter: Letter[Request]) -> None:
        self.letter, self.request = letter, letter.header
        self.site = site_for(self.request.setup, letter.premises)
        self.slot = self._claim_a_slot()
        self.held: Tree = {}
        """For the reply."""
        self._spent, self._resumed = 0.0, 0.0

    @property
    def seconds(self) -> float:
        """So far, without the pauses."""
        return self._spent + time.perf_counter() - self._resumed

    @contextmanager
    def running(self, pauses: bool = False, deterministic: bool = False) -> Iterator[None]:
        """Unless it then `pauses`, what the block has made can be used anywhere."""
        site, experiment = self.site, self.site.experiment
        exact = (deterministic or experiment.deterministic) and site.device.type != "cpu"
        notes = site.notes if experiment.deterministic else []
        self._resumed = time.perf_counter()
        try:
            with (
                pinned_threads(experiment.threads or 1),
                within(experiment.timeout, self._spent),
                deterministic_kernels(notes) if exact else nullcontext(),
                self.slot.active(),
            ):
                yield
        except BaseException:
            pauses = False
            self.slot.built.clear()  # a hook that was cut short may have changed more than tensors
            raise
        finally:
            self._spent = self.seconds
            if not pauses:
                self.slot.join()

    def client(self) -> Client:
        """In the state that the request names, with what was sent merged in.

        Unless the request asks a hook, its model is then the post model.
        """
        request, folder, strategy = self.request, self.site.folder, self.site.experiment.strategy
        stored = self.load("state", folder.scratch if request.continues else folder.clients)
        sent = self.letter.payload
        client = self.site.lend(request.client, request.round, stored, sent, self.slot)
        if not request.continues:
            with seeded(self.site.experiment.seed, client.round, client.who.name, "receive"):
                strategy.receive(client)
                if client.round > 1:  # before that, nothing has been aggregated
                    strategy.adapt.apply(client)
                if not request.hook:
                    strategy.personalise(client)
        return client

    def load(self, role: str, store: Store) -> Tree:
        """The request's `state` or `set_aside`, which is not to be changed."""
        return self.letter.held.get(role) or store.load(getattr(self.request, role))

    def save(self, role: str, store: Store, tree: Tree) -> str:
        """The name for the reply. Inline it has none yet: the server takes the tree itself."""
        if not self.request.setup.inline:
            return store.save(tree)
        self.held[role] = copied(tree)
        return ""

    def _claim_a_slot(self) -> Slot:
        """If all are taken, a client that began early has to begin again."""
        started = self.site.started
        taken = [slot for slot, _ in started.values()]
        if free := [slot for slot in self.site.slots if slot not in taken]:
            return free[0]
        slot, _ = started.popitem()[1]
        slot.join()
        return slot

"""Sending requests to a run's clients, with the names of their states, and taking the replies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.serverapp import Grid

from fedpeel.models.origins import without
from fedpeel.randomness import seeded
from fedpeel.report.display import Display
from fedpeel.runs.commits import Committer
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.training_path import TrainingPath
from fedpeel.server.accountant import Accountant
from fedpeel.server.participant import Participant
from fedpeel.server.plan import Plan
from fedpeel.server.runtime import ServerRuntime
from fedpeel.strategies.adaptations import Prior
from fedpeel.strategies.server import Server
from fedpeel.strategies.traits import aggregates_anywhere, sends_only_weights
from fedpeel.transport.deployed import DeployedTransport
from fedpeel.transport.messages import SECURE, STUDY, TRAIN, Failure, Message, Reply, Request
from fedpeel.transport.simulated import SimulatedTransport
from fedpeel.trees import Tree, copied, leaves

_UNREPORTED = TrainingPath()


class Coordinator:
    def __init__(
        self, plan: Plan, folder: RunFolder, committer: Committer, grid: Grid, display: Display
    ) -> None:
        self.plan, self.folder, self.committer, self.display = plan, folder, committer, display
        experiment, at_sites = plan.experiment, committer.committed.at_sites
        shares_disk = getattr(grid, "shares_disk", True)
        inline = getattr(grid, "in_process", False) and not at_sites
        beside_clients = inline and aggregates_anywhere(experiment.strategy)
        self.runtime = ServerRuntime(plan, str(experiment.device) if beside_clients else "cpu")
        self.load = partial(committer.load, folder.server)
        self.keep = partial(committer.keep, folder.server)
        self.accountant = (
            Accountant(plan, folder, committer.committed.last.round)
            if experiment.dp.epsilon
            else None
        )
        self.said = set(committer.committed.notes)
        """The clients' notes that the user has seen."""
        self.paths: dict[str, TrainingPath] = {}
        """As `Manifest.paths`. A resumed run may be on another machine, so it starts empty."""
        self._transport = (
            DeployedTransport(grid, experiment.timeout, display, plan.population.nodes)
            if at_sites
            else SimulatedTransport(grid, experiment.timeout, display, not beside_clients)
        )
        setup = plan.setup(at_sites or (str(folder.path) if shares_disk else ""))
        self._setup = setup.model_copy(
            update={"inline": inline, "init": committer.committed.init_at_sites}
        )
        self._sends_states = bool(at_sites) or not shares_disk
        self._lacking_frozen = {client.name for client in plan.clients if at_sites}

    def payloads(self, server: Server, clients: Sequence[Participant]) -> list[Tree]:
        """What the strategy sends to each client."""
        experiment, trees = self.plan.experiment, []
        if clients and sends_only_weights(experiment.strategy):
            return [experiment.strategy.send(server, clients[0].who)] * len(clients)
        for client in clients:
            with seeded(experiment.seed, server.round, client.who.name, "send"):
                trees.append(experiment.strategy.send(server, client.who))
        return trees

    def ask(
        self,
        kind: str,
        activity: str,
        clients: Sequence[Participant],
        trees: Sequence[Tree],
        **request: Any,
    ) -> Iterator[tuple[Participant, Message[Reply]]]:
        """Send each client its tree now, and yield the replies in order."""
        copies: dict[tuple[tuple[str, int, Any, Any], ...], Tree] = {}
        messages, experiment = [], self.plan.experiment
        splits_loss = kind == STUDY and "attribution" in experiment.analysis.studies
        if splits_loss or (isinstance(experiment.strategy.adapt, Prior) and "hook" not in request):
            request["class_shares"] = self.plan.population.class_shares()
        for client, tree in zip(clients, trees, strict=True):
            tree, left_out = without(self.runtime.frozen, tree)
            # Most methods send all clients the very same tensors, which are copied once.
            identity = tuple((at, t.data_ptr(), t.shape, t.stride()) for at, t in leaves(tree))
            if identity not in copies:
                copies[identity] = copied(tree)
            header = Request(
                setup=self._setup,
                client=client.who.name,
                state=client.state,
                committed=self.committer.committed.names_of(client.who.name),
                left_out=left_out,
                pre_state=client.pre_state,
                secrets=client.secrets,
                mechanism=client.mechanism if kind == TRAIN else None,
                path=self.paths.get(self._place_of(client), _UNREPORTED),
                **request,
            )
            named = {"state": client.state, "pre_state": client.pre_state}
            named = {"secrets": client.secrets} if kind in SECURE else named
            held = {role: own for role in named if (own := self.committer.held(named[role]))}
            needed = [*named.values(), self.plan.frozen * (client.who.name in self._lacking_frozen)]
            files = self.folder.client_files(needed) if self._sends_states else {}
            messages.append(Message(header, copies[identity], states=held, files=files))
        replies = self._transport.deliver(kind, messages, activity)
        lasts = request.get("hook") == "train"
        pairs = zip(clients, replies, strict=True)
        return ((client, self._stored(client, reply, lasts)) for client, reply in pairs)

    def _stored(self, client: Participant, reply: Message[Reply], lasts: bool) -> Message[Reply]:
        """Take charge of the states that came with it."""
        if not reply.header.failure:
            self._lacking_frozen.discard(client.who.name)
        if path := reply.header.path:
            place = self._place_of(client)
            self.paths[place] = self.paths.get(place, path).joined(path)
        folder = self.folder
        folder.take_client_files(reply.files)
        stores = {"state": folder.clients} if lasts else {}
        names = {
            role: self.committer.keep(stores.get(role, folder.scratch), tree)
            for role, tree in reply.states.items()
        }
        return replace(reply, header=reply.header.model_copy(update=names)) if names else reply

    def _place_of(self, client: Participant) -> str:
        return client.who.name if self.plan.population.agreement else ""

    def forget_secrets(self, client: Participant) -> None:
        self.committer.release(client.secrets)
        client.secrets = ""

    def report(self, failure: Failure, event: str) -> None:
        """Tell the user of a client's failure, or stop if it was not the client's own."""
        if failure.traceback:
            self.folder.log(event, failure.traceback)
        if failure.kind in ("input", "fatal"):
            raise failure.as_error()
        self.display.warn(f"{event} ({failure})")

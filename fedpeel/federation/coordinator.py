"""The server's standing equipment for a run: its workspace, and its line to the clients."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.serverapp import Grid

from fedpeel.errors import InputError, RunError
from fedpeel.federation.attendance import Attendance
from fedpeel.federation.courier import Courier
from fedpeel.federation.plan import Plan
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.federation.site_courier import SiteCourier
from fedpeel.federation.workspace import Workspace
from fedpeel.randomness import seeded
from fedpeel.report.display import Display
from fedpeel.runs.commits import Committer
from fedpeel.runs.folder import RunFolder
from fedpeel.strategies.server import Server
from fedpeel.strategies.traits import aggregates_anywhere, sends_only_weights
from fedpeel.trees import Tree, copied, leaves


class Coordinator:
    def __init__(
        self, plan: Plan, folder: RunFolder, committer: Committer, grid: Grid, display: Display
    ) -> None:
        self.plan, self.folder, self.committer, self.display = plan, folder, committer, display
        experiment, at_sites = plan.experiment, committer.committed.at_sites
        shares_disk = getattr(grid, "shares_disk", True)
        inline = getattr(grid, "in_process", False) and not at_sites
        beside_clients = inline and aggregates_anywhere(experiment.strategy)
        self.workspace = Workspace(plan, str(experiment.device) if beside_clients else "cpu")
        self.load = partial(committer.load, folder.server)
        self.keep = partial(committer.keep, folder.server)
        self.said = set(committer.committed.notes)
        """The clients' notes that the user has heard."""
        self._courier = (
            SiteCourier(grid, experiment.timeout, display, plan.roster.nodes)
            if at_sites
            else Courier(grid, experiment.timeout, display)
        )
        setup = plan.setup(at_sites or (str(folder.path) if shares_disk else ""))
        self._setup = setup.model_copy(update={"inline": inline})
        self._sends_states = bool(at_sites) or not shares_disk

    def offers(self, server: Server, clients: Sequence[Attendance]) -> list[Tree]:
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
        clients: Sequence[Attendance],
        trees: Sequence[Tree],
        **request: Any,
    ) -> Iterator[tuple[Attendance, Letter[Reply]]]:
        """Send each client its tree now, and yield the replies in order."""
        copies: dict[tuple[tuple[str, int, Any, Any], ...], Tree] = {}
        letters = []
        for client, tree in zip(clients, trees, strict=True):
            # Most methods send all clients the very same tensors, which are copied once.
            identity = tuple((at, t.data_ptr(), t.shape, t.stride()) for at, t in leaves(tree))
            if identity not in copies:
                copies[identity] = copied(tree)
            header = Request(
                setup=self._setup,
                client=client.who.name,
                state=client.state,
                committed=self.committer.committed.names_of(client.who.name),
                set_aside=client.set_aside,
                **request,
            )
            named = {"state": client.state, "set_aside": client.set_aside}
            held = {role: own for role in named if (own := self.committer.held(named[role]))}
            files = self.folder.client_files(named.values()) if self._sends_states else {}
            letters.append(Letter(header, copies[identity], held=held, files=files))
        replies = self._courier.deliver(kind, letters, activity)
        lasts = request.get("hook") == "train"
        return zip(clients, (self._stored(reply, lasts) for reply in replies), strict=True)

    def _stored(self, reply: Letter[Reply], lasts: bool) -> Letter[Reply]:
        """Take charge of the states that came with it."""
        folder = self.folder
        folder.take_client_files(reply.files)
        stores = {"state": folder.clients if lasts else folder.scratch, "set_aside": folder.scratch}
        names = {role: self.committer.keep(stores[role], tree) for role, tree in reply.held.items()}
        return replace(reply, header=reply.header.model_copy(update=names)) if names else reply

    def report(self, failure: Failure, event: str) -> None:
        """Tell the user of a client's failure, or stop if it was not the client's own."""
        if failure.traceback:
            self.folder.log(event, failure.traceback)
        if failure.kind in ("input", "fatal"):
            raise (InputError if failure.kind == "input" else RunError)(failure.message)
        self.display.warn(f"{event} ({failure})")

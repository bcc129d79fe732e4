"""The server's standing equipment for a run: its workspace, and its line to the clients."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from flwr.serverapp import Grid
from torch import nn

from fedpeel.errors import InputError, RunError
from fedpeel.federation.attendance import Attendance
from fedpeel.federation.courier import Courier
from fedpeel.federation.plan import Plan
from fedpeel.federation.protocol import Failure, Letter, Reply, Request
from fedpeel.federation.site_courier import SiteCourier
from fedpeel.randomness import seeded
from fedpeel.report.display import Display
from fedpeel.runs.folder import RunFolder
from fedpeel.runs.manifest import Manifest, Snapshot
from fedpeel.strategies.server import Server
from fedpeel.trees import Tree, first_non_finite, leaves, pack


class Workspace:
    """Lends a strategy its `Server` from a snapshot, and saves it as another."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._strategy, self._store = plan, plan.experiment.strategy, folder.server
        self.profiles = tuple(plan.profiles)

    @cached_property
    def _modules(self) -> nn.ModuleDict:
        return self._plan.server_modules()

    def lend(self, snapshot: Snapshot) -> Server:
        """For the round after the snapshot's. It always comes from disk, as it would on resume."""
        stored = self._store.load(snapshot.server)
        for name, tensors in stored.get("modules", {}).items():
            self._modules[name].load_state_dict(tensors, strict=False)
        self._strategy.load(self._modules, self._store.load(snapshot.weights))
        self._modules.train().zero_grad()
        state, roster = stored.get("state", {}), self._plan.roster
        return Server(
            snapshot.round + 1, self.profiles, self._modules, state, roster.classes, roster.domains
        )

    def save(self, server: Server, clients: dict[str, str]) -> Snapshot:
        weights = self._strategy.weights(server.modules)
        if path := first_non_finite(weights):
            raise RunError(
                f"Training diverged: after aggregation {path} holds NaN or infinity. "
                "Start a new run with a lower lr."
            )
        rest = {"modules": self._strategy.resident(server.modules), "state": server.state}
        return Snapshot(
            round=server.round,
            weights=self._store.save(weights),
            server=self._store.save(rest),
            clients={name: state for name, state in sorted(clients.items()) if state},
        )


class Coordinator:
    def __init__(
        self, plan: Plan, folder: RunFolder, manifest: Manifest, grid: Grid, display: Display
    ) -> None:
        self.plan, self.folder, self.display = plan, folder, display
        self.workspace = Workspace(plan, folder)
        self.committed = manifest
        """The last commit."""
        timeout, shares_disk = plan.experiment.timeout, getattr(grid, "shares_disk", True)
        self._courier = (
            SiteCourier(grid, timeout, display, plan.roster.nodes)
            if manifest.at_sites
            else Courier(grid, timeout, display)
        )
        self._setup = plan.setup(manifest.at_sites or (str(folder.path) if shares_disk else ""))
        self._sends_states = bool(manifest.at_sites) or not shares_disk

    def offers(self, server: Server, clients: Sequence[Attendance]) -> list[Tree]:
        """What the strategy sends to each client."""
        experiment, trees = self.plan.experiment, []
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
        packed: dict[tuple[tuple[str, int, Any, Any], ...], bytes] = {}
        letters = []
        for client, tree in zip(clients, trees, strict=True):
            # Most methods send all clients the very same tensors, which are packed once.
            identity = tuple((at, t.data_ptr(), t.shape, t.stride()) for at, t in leaves(tree))
            if identity not in packed:
                packed[identity] = pack(tree)
            header = Request(
                setup=self._setup,
                client=client.who.name,
                state=client.state,
                committed=self.committed.names_of(client.who.name),
                set_aside=client.set_aside,
                **request,
            )
            named = (client.state, client.set_aside) if self._sends_states else ()
            letters.append(Letter(header, packed[identity], files=self.folder.client_files(named)))
        replies = self._courier.deliver(kind, letters, activity)
        return zip(clients, map(self._shelved, replies), strict=True)

    def _shelved(self, reply: Letter[Reply]) -> Letter[Reply]:
        self.folder.take_client_files(reply.files)
        return reply

    def report(self, failure: Failure, event: str) -> None:
        """Tell the user of a client's failure, or stop if it was not the client's own."""
        if failure.traceback:
            self.folder.log(event, failure.traceback)
        if failure.kind in ("input", "fatal"):
            raise (InputError if failure.kind == "input" else RunError)(failure.message)
        self.display.warn(f"{event} ({failure})")

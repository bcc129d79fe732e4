"""The server's modules and state, from a snapshot and back into one."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from fedpeel.errors import RunError
from fedpeel.runs.manifest import Snapshot
from fedpeel.server.plan import Plan
from fedpeel.strategies.server import Server
from fedpeel.trees import Tree, copied, first_non_finite


class ServerRuntime:
    def __init__(self, plan: Plan, device: str = "cpu") -> None:
        self._plan, self._strategy = plan, plan.experiment.strategy
        self.device, self.profiles = torch.device(device), tuple(plan.profiles)

    @cached_property
    def _modules(self) -> nn.ModuleDict:
        return self._plan.server_modules().to(self.device)

    def restore(self, snapshot: Snapshot, load: Callable[[str], Tree]) -> Server:
        """For the round after the snapshot's. It has nothing else to go on, as on resume."""
        stored = load(snapshot.server)
        for name, tensors in stored.get("modules", {}).items():
            self._modules[name].load_state_dict(tensors, strict=False)
        self._strategy.load(self._modules, load(snapshot.weights))
        self._modules.train().zero_grad()
        state, population = copied(stored.get("state", {}), self.device), self._plan.population
        return Server(
            snapshot.round + 1,
            self.profiles,
            self._modules,
            state,
            population.classes,
            population.domains,
        )

    def save(
        self, server: Server, clients: dict[str, str], keep: Callable[[Tree], str]
    ) -> Snapshot:
        weights = self._strategy.weights(server.modules)
        if path := first_non_finite(weights):
            raise RunError(
                f"Training diverged: after aggregation {path} holds NaN or infinity. "
                "Start a new run with a lower lr."
            )
        rest = {"modules": self._strategy.resident(server.modules), "state": server.state}
        return Snapshot(
            round=server.round,
            weights=keep(copied(weights)),
            server=keep(copied(rest)),
            clients={name: state for name, state in sorted(clients.items()) if state},
        )

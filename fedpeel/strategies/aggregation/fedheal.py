from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.rules.mean import EntryMean
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Profile
from fedpeel.trees import Tensors


class FedHEAL(Strategy):
    """Drop a client's inconsistent changes, and weigh up those that move far (Chen et al., 2024).

    A parameter's change counts if at least τ of the client's changes to it had that sign. With d
    the squared norm of what counts, a client's weight gains Δp ← (1 − β) Δp + β d / Σd, and the
    weights are then scaled to a sum of 1. The server holds a counter for each client and parameter.
    """

    tau: Annotated[float, Field(ge=0, le=1)] = 0.3
    beta: Annotated[float, Field(ge=0, le=1)] = 0.4

    refuses = frozenset({"rule"})

    def start(self, server: Server) -> None:
        samples = torch.tensor([who.samples for who in server.clients]).double()
        zeros = torch.zeros_like(samples)
        server.state = {"weights": samples / samples.sum(), "momenta": zeros, "clients": {}}

    def join(self, server: Server, new: Sequence[Profile]) -> None:
        samples = torch.tensor([who.samples for who in server.clients]).double()
        shares, state = samples[-len(new) :] / samples.sum(), server.state
        state["weights"] = torch.cat([state["weights"] * (1 - shares.sum()), shares])
        state["momenta"] = torch.cat([state["momenta"], torch.zeros_like(shares)])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        current, received = self.weights(server.modules), list(updates)
        counting, distances = zip(
            *(self._consistent(server, each) for each in received), strict=True
        )
        present, moved = [update.who.index for update in received], torch.tensor(distances).double()
        weights, momenta = server.state["weights"], server.state["momenta"]
        momenta[present] = momenta[present].lerp(moved / moved.sum().clamp(min=1e-300), self.beta)
        weights[present] += momenta[present]
        weights /= weights.sum()
        average = EntryMean(current)
        for update, entries in zip(received, counting, strict=True):
            average.add(update.payload["weights"], entries, float(weights[update.who.index]))
        self.load(server.modules, average.mean)

    def _consistent(self, server: Server, update: Update) -> tuple[Tensors, float]:
        """The entries that count, which all of a buffer's do, and d."""
        current, distance = self.weights(server.modules), 0.0
        first = {"rounds": torch.tensor(0), "rises": self.trained_zeros(server.modules)}
        past = server.state["clients"].setdefault(str(update.who.index), first)
        past["rounds"] += 1
        entries = {name: torch.ones_like(each, dtype=torch.bool) for name, each in current.items()}
        for name, rises in past["rises"].items():
            change = update.payload["weights"][name] - current[name]
            rises += change >= 0
            alike = torch.where(change >= 0, rises, past["rounds"] - rises)
            entries[name] = alike / past["rounds"] >= self.tau
            distance += float((change * entries[name]).square().sum())
        return entries, distance

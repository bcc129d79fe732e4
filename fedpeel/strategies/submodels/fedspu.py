from collections.abc import Hashable, Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from fedpeel.models import Models
from fedpeel.models.families import Ratio
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.rules.mean import EntryMean
from fedpeel.strategies.server import Server, Update
from fedpeel.strategies.submodels.pruning import Channels
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree, same_shapes


class FedSPU(Strategy):
    """Update a random part of each client's model, and freeze the rest (Niu et al., 2025).

    In each round the server draws a client's active neurons, and sends only their weights. The
    other neurons keep the client's own values, and still take part in its forward pass. The server
    sets each weight to the mean over the clients for which it was active.

    Here the gradients of frozen weights are computed and then dropped, so freezing saves traffic
    but no computation. The paper's optional early stopping of clients is left out.
    """

    ratios: Annotated[tuple[Ratio, ...], Field(min_length=1)] = (0.2, 0.4, 0.6, 0.8, 1.0)
    """The shares of each layer's neurons that are active. They are dealt to the clients in turn."""

    refuses = frozenset({"rule"})
    uploads = "the weights between its active neurons"
    payload = Payload(keys=("active",))
    packs_weights = True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": Channels(make(), make.example()).model}

    def send(self, server: Server, to: Profile) -> Tree:
        channels = Channels.of(server.modules["model"])
        ratio = self.ratios[to.index % len(self.ratios)]
        active = channels.strongest(torch.rand(channels.count), ratio)
        return {"weights": channels.packed(self.weights(server.modules), active), "active": active}

    def receive(self, client: Client) -> None:
        kept, came = client.state.get("own") or self.weights(client.modules), client.received
        own = {name: kept[name] for name in came["weights"]}
        merged = Channels.of(client.model).unpacked(came["weights"], own, came["active"])
        self.load(client.modules, merged)

    def train(self, client: Client) -> Tree:
        channels, active = Channels.of(client.model), client.received["active"]
        start = {name: each.detach().clone() for name, each in client.model.named_parameters()}
        trained = channels.entries(start, active)
        client.state = {"trained": trained}
        client.fit()
        # Weight decay has moved the frozen entries too, so they are restored.
        now = client.model.state_dict()
        self.load(client.modules, {at: now[at].where(trained[at], start[at]) for at in start})
        client.state = {"own": self.weights(client.modules)}
        return {"weights": channels.packed(client.state["own"], active), "active": active}

    def gradients(self, step: Step) -> None:
        for name, parameter in step.model.named_parameters():
            if parameter.grad is not None:
                parameter.grad *= step.client.state["trained"][name]

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        same_shapes(sent, update.payload)
        if not sent["active"].equal(update.payload["active"]):
            raise ValueError("its active neurons are not those that it was sent")

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        channels, current = Channels.of(server.modules["model"]), self.weights(server.modules)
        average = EntryMean(current)
        for update in updates:
            packed, active = update.payload["weights"], update.payload["active"]
            whole = channels.unpacked(packed, current, active)
            average.add(whole, channels.entries(current, active), update.who.samples)
        self.load(server.modules, average.mean)

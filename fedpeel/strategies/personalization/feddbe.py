from collections.abc import Hashable, Iterator
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models import Models, head_name
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import averages
from fedpeel.strategies.parts.heads import Head
from fedpeel.strategies.payload import Payload
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree


class ShiftedHead(Head):
    """A head that adds a trained vector to the features, and has room for their running mean."""

    running: Tensor

    def extend(self) -> None:
        self.shift = nn.Parameter(torch.zeros(self.in_features))
        self.register_buffer("running", torch.zeros(self.in_features), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input + self.shift)


class FedDBE(Strategy):
    """Keep a client's bias in a private vector, and align the mean features (Zhang et al., 2023).

    The whole model is averaged. A client's head gets z + b, where z is the features and b is a
    private vector that starts at 0. The client adds κ/2 · mean((m − m_g)²) to its loss. The running
    mean m starts each round at 0, and each step sets m ← (1 − μ)m + μ · mean(z).

    Round 1 is the warm-up, which has neither b nor that term. Its clients send their last m, and
    m_g is the mean of those, weighted by samples. It then stays fixed.

    PFLlib warms up all clients before its round 1, and discards their weights. Here the warm-up
    takes that round's clients, and its weights are averaged. b is trained by the experiment's
    optimiser. On a frozen extractor the term has no gradient, so only b differs from FedAvg.
    """

    kappa: NonNegativeFloat = 50.0
    """κ: the pull of a client's mean feature towards the global one."""
    mu: Annotated[float, Field(gt=0, le=1)] = 1.0
    """μ: the newest batch's share of the running mean."""

    needs = frozenset({"labels"})
    uploads = "the model, and in round 1 its mean feature"
    payload = Payload(keys=("mean",))
    aggregates_sums = True

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": ShiftedHead.install(make())}

    def kept_home(self, module: nn.Module) -> set[str]:
        return super().kept_home(module) | {f"{head_name(module)}.shift"}

    def send(self, server: Server, to: Profile) -> Tree:
        sent = super().send(server, to)
        if "global_mean" in server.state:
            sent["global_mean"] = server.state["global_mean"]
        return sent

    def train(self, client: Client) -> Tree:
        head = ShiftedHead.of(client.model)
        head.running.zero_()
        update = super().train(client)
        if "global_mean" not in client.received:
            update["mean"] = head.running
        return update

    def summand(self, client: Client, update: Tree) -> Tree:
        return averages.weighted(client, update, "mean")

    def loss(self, step: Step) -> Tensor:
        running = ShiftedHead.of(step.model).running
        mean = (1 - self.mu) * running + self.mu * step.features.flatten(0, -2).float().mean(0)
        running.copy_(mean.detach())
        if "global_mean" not in step.client.received:
            return super().loss(step)
        gap: Tensor = mean - step.client.received["global_mean"]
        return super().loss(step) + self.kappa / 2 * gap.square().mean()

    def gradients(self, step: Step) -> None:
        if "global_mean" not in step.client.received:
            ShiftedHead.of(step.model).shift.grad = None

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        if "global_mean" not in server.state:
            averages.check_shape(update, "mean", ShiftedHead.of(server.modules["model"]).running)

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        if "global_mean" in server.state:
            super().aggregate(server, updates)
            return
        mean = averages.Average("mean")
        super().aggregate(server, noting(updates, mean.add))
        server.state["global_mean"] = mean.value()

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedpeel.models.parts import head_of
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.server import Server, Update, noting
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree


class FedFA(Strategy):
    """Hold features to shared anchors, and calibrate the head on those (Zhou et al., 2023).

    The loss gains μ/2 · ‖feature − anchor of its class‖² and the head's cross-entropy on the
    anchors, which start as unit vectors. Ours: both terms act in one step, where the paper takes
    two, and an anchor moves by 1 − `decay` to the class's mean under the clients' trained models,
    where the paper gathers that mean during training.
    """

    mu: NonNegativeFloat = 0.1
    """The pull towards the anchors."""
    calibration: NonNegativeFloat = 1.0
    """The weight of the head's loss on them."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.5

    needs = frozenset({"labels", "classes"})
    uploads = f"the model, and {prototypes.UPLOADS}"
    payload = prototypes.MEANS
    aggregates_sums = True
    steady_step = True

    def start(self, server: Server) -> None:
        server.state["anchors"] = torch.eye(*head_of(server.modules["model"]).weight.shape)

    def send(self, server: Server, to: Profile) -> Tree:
        return super().send(server, to) | {"anchors": server.state["anchors"]}

    def loss(self, step: Step) -> Tensor:
        anchors = step.client.received["anchors"]
        gap: Tensor = (step.features - anchors[step.batch.labels]).square().sum(1).mean()
        calibration = prototypes.calibration_loss(head_of(step.model), anchors)
        return super().loss(step) + self.mu / 2 * gap + self.calibration * calibration

    def train(self, client: Client) -> Tree:
        return super().train(client) | prototypes.class_means(client)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        super().check(server, sent, update)
        prototypes.check_means(update, sent["anchors"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        anchors = server.state["anchors"]
        pooled = prototypes.PooledMeans(anchors)
        super().aggregate(server, noting(updates, pooled.add))
        server.state["anchors"] = anchors.lerp(pooled.or_else(anchors), 1 - self.decay)

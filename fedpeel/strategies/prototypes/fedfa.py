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
    """Pull features to shared anchors, and calibrate the head on the anchors (Zhou et al., 2023).

    A client adds two terms to its loss: μ/2 · ‖feature − anchor of its class‖², and the head's
    cross-entropy on the anchors. The anchors start as unit vectors. In each round an anchor moves a
    share 1 − `decay` of the way to its class's mean feature.

    We depart from the paper in two ways. Both terms act in one step, whereas the paper takes two.
    The class means are taken with the clients' trained models, whereas the paper gathers them
    during training.
    """

    mu: NonNegativeFloat = 0.1
    """μ: the pull of features towards the anchors."""
    calibration: NonNegativeFloat = 1.0
    """The weight of the head's loss on the anchors."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of an anchor that is kept from one round to the next."""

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

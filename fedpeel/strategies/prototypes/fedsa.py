from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models.parts import head_of
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.prototypes.fedproto import FedProto
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class FedSA(FedProto):
    """FedProto with semantic anchors that depend little on any client's model (Zhou et al., 2025).

    The anchors start as a random projection. In each round they move a share 1 − `decay` of the way
    to the clients' means. Besides FedProto's pull, a client minimises a contrastive term with a
    margin, and the head's cross-entropy on the anchors.

    The margin is the mean distance between nearest neighbours, either among the anchors or among
    the client's last means, whichever is larger.
    """

    contrast: NonNegativeFloat = 1.0
    """λ₂: the weight of the contrastive term. The paper's λ₁ is `lambda`."""
    calibration: NonNegativeFloat = 1.0
    """λ₃: the weight of the head's loss on the anchors."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.9999
    """The share of an anchor that is kept from one round to the next."""

    aggregates_sums = True
    steady_step = True

    def start(self, server: Server) -> None:
        classes, size = head_of(server.modules["model"]).weight.shape
        anchors = nn.Linear(size, size)(torch.randn(classes, size)).detach()
        server.state = {"prototypes": anchors, "known": torch.ones(classes, dtype=torch.bool)}

    def train(self, client: Client) -> Tree:
        anchors = client.received["prototypes"]
        margin = prototypes.nearest_gaps(anchors.cpu()).mean().to(anchors.device)
        client.state = {"margin": margin.maximum(client.state.get("margin", margin))}
        update = super().train(client)
        own = update["means"].cpu()[update["counts"].cpu() > 0]
        client.state = {"margin": prototypes.nearest_gaps(own).mean()}
        return update

    def loss(self, step: Step) -> Tensor:
        anchors, margin = step.client.received["prototypes"], step.client.state["margin"]
        contrast = prototypes.margin_loss(step.features, step.batch.labels, anchors, margin)
        calibration = prototypes.calibration_loss(head_of(step.model), anchors)
        return super().loss(step) + self.contrast * contrast + self.calibration * calibration

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        anchors = server.state["prototypes"]
        super().aggregate(server, updates)
        server.state["prototypes"] = anchors.lerp(server.state["prototypes"], 1 - self.decay)

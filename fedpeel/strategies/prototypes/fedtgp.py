from collections.abc import Hashable, Iterator

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import nn

from fedpeel.models import Models
from fedpeel.models.parts import head_of
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.descent import ClassVectors, descend
from fedpeel.strategies.prototypes.fedproto import FedProto
from fedpeel.strategies.server import Server, Update


class FedTGP(FedProto):
    """FedProto with global prototypes that the server trains to lie apart (Zhang et al., 2024).

    The prototypes minimise the cross-entropy of their negated distances from the clients' means,
    with a margin added for a mean's own class. As in the authors' code, the margin is the largest
    distance between a class's unweighted mean and its nearest neighbour, up to `margin-cap`.
    """

    margin_cap: NonNegativeFloat = 100.0
    """The upper limit of the margin."""
    server_epochs: NonNegativeInt = 100
    """The number of passes that the server makes over the clients' means in each round."""
    server_batch_size: PositiveInt = 10
    """The number of class means in each of the server's steps."""
    server_lr: NonNegativeFloat = 0.01
    """The learning rate of the prototypes."""

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        modules = super().build(make, variant)
        if variant is None:
            modules["vectors"] = ClassVectors(*head_of(modules["model"]).weight.shape)
        return modules

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        means, labels = map(torch.cat, zip(*map(prototypes.present_means, updates), strict=True))
        centres = torch.stack([means[labels == label].mean(0) for label in labels.unique()])
        margin = prototypes.nearest_gaps(centres).max().clamp(max=self.margin_cap)
        vectors = server.modules["vectors"]
        losses = (
            prototypes.margin_loss(means[rows], labels[rows], vectors(), margin)
            for _ in range(self.server_epochs)
            for rows in torch.randperm(len(labels)).split(self.server_batch_size)
        )
        descend(torch.optim.SGD(vectors.parameters(), self.server_lr), losses)
        server.state["prototypes"] = vectors().detach()
        server.state["known"].fill_(True)

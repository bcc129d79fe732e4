from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat
from torch.nn import functional

from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.descent import descend
from fedpeel.strategies.personalization.lg_fedavg import LGFedAvg
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client
from fedpeel.trees import Tree


class FedGH(LGFedAvg):
    """Train one head on the server, from the clients' class means (Yi et al., 2023).

    The server takes one gradient step on each client's means in turn. The resulting head replaces
    every client's own.
    """

    server_lr: NonNegativeFloat = 0.01
    """The learning rate of the server's steps on the head."""

    needs = LGFedAvg.needs | {"classes", "trainable-head"}
    refuses = frozenset({"private", "rule"})
    uploads = prototypes.UPLOADS
    payload = prototypes.MEANS

    def train(self, client: Client) -> Tree:
        client.fit()
        return prototypes.class_means(client)

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        prototypes.check_means(update, sent["weights"]["weight"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        head = server.modules["head"].requires_grad_()
        batches = map(prototypes.present_means, updates)
        losses = (functional.cross_entropy(head(means), labels) for means, labels in batches)
        descend(torch.optim.SGD(head.parameters(), self.server_lr), losses)

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree


class FedDistill(Strategy):
    """Share each class's mean prediction, and learn from other clients' (Jeong et al., 2018).

    A client adds γ times the cross-entropy from a teacher to its loss. The teacher of a sample is
    the mean softmax output for the sample's class, averaged over the other clients of the last
    round. The method is also known as FD.

    PFLlib differs: it averages the scores before softmax, and includes the client's own.
    """

    gamma: NonNegativeFloat = 1.0
    """γ: the weight of the distillation loss."""

    shared = None
    needs = frozenset({"labels", "classes"})
    uploads = "each class's mean prediction and count"
    payload = prototypes.MEANS
    steady_step = True

    def start(self, server: Server) -> None:
        server.state = {"total": torch.zeros(len(server.classes), len(server.classes)), "own": {}}

    def send(self, server: Server, to: Profile) -> Tree:
        # A client's row sums to 1 if it has the class, so the rows' sums count the teachers.
        others = server.state["total"] - server.state["own"].get(str(to.index), 0)
        teachers = others.sum(1, keepdim=True).round()
        return {"teacher": torch.where(teachers > 0, others / teachers, 0)}

    def loss(self, step: Step) -> Tensor:
        teacher = step.client.received["teacher"][step.batch.labels]
        distilled: Tensor = -(teacher * step.output.log_softmax(1)).sum(1).mean()
        return super().loss(step) + self.gamma * distilled

    def train(self, client: Client) -> Tree:
        client.fit()
        return prototypes.class_means(client, lambda step: step.output.softmax(1))

    def check(self, server: Server, sent: Tree, update: Update) -> None:
        prototypes.check_means(update, sent["teacher"])

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        own = {str(update.who.index): update.payload["means"] for update in updates}
        server.state = {"total": sum(own.values()), "own": own}

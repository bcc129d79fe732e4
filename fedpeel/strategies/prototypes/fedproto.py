from collections.abc import Hashable, Iterator

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.heads import PrototypeHead
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Client, Profile, Step
from fedpeel.trees import Tree


class FedProto(prototypes.SharesMeans):
    """Share class means of the features instead of weights (Tan et al., 2022).

    A client adds λ · mean((feature − prototype of its class)²) to its loss, and predicts the class
    of the nearest prototype. The server averages the clients' class means, weighted by their sample
    counts. A class that no client sends keeps its prototype.

    A client computes its means with its trained model. PFLlib gathers them during training.
    """

    lambda_: NonNegativeFloat = 0.1
    """λ: the pull of features towards the global prototypes."""

    aggregates_sums = True
    steady_step = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"model": PrototypeHead.install(make())}

    def start(self, server: Server) -> None:
        head = PrototypeHead.of(server.modules["model"])
        server.state = {"prototypes": head.prototypes, "known": head.known}

    def send(self, server: Server, to: Profile) -> Tree:
        return server.state

    def receive(self, client: Client) -> None:
        head = PrototypeHead.of(client.model)
        head.prototypes.copy_(client.received["prototypes"])
        head.known.copy_(client.received["known"])

    def loss(self, step: Step) -> Tensor:
        return super().loss(step) + self.lambda_ * prototypes.gaps(step).square().mean()

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        prototypes.PooledMeans(server.state["prototypes"], updates).update(server.state)

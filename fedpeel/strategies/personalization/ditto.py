from collections.abc import Hashable

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from fedpeel.models import Models
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts.penalties import squared_distance
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class Ditto(Strategy):
    """Keep a personal model near a global one that is trained beside it (Li et al., 2021).

    Each client trains a twin of the model exactly as FedAvg would. Its personal model v minimises
    the task's loss + λ/2 · ‖v − g‖², where g is the twin as received. The personal model never
    leaves the client.
    """

    lambda_: NonNegativeFloat = 0.1
    """λ: the pull of the personal model towards the global one."""
    personal_epochs: PositiveInt | None = None
    """The number of epochs for the personal model in each round. Default: `epochs`."""

    shared = "twin"
    uploads = "a twin of the model"

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        return {"twin": make()} if variant is None else {"model": make(), "twin": make()}

    def train(self, client: Client) -> Tree:
        client.fit(["twin"])
        client.fit(loss=self._personal_loss, epochs=self.personal_epochs)
        return {"weights": self.weights(client.modules)}

    def _personal_loss(self, step: Step) -> Tensor:
        distance = squared_distance(step.model, step.client.received["weights"])
        return step.task_loss + self.lambda_ / 2 * distance

from pydantic import NonNegativeInt

from fedpeel.models import Layers
from fedpeel.strategies.base import Strategy
from fedpeel.training.client import Client
from fedpeel.trees import Tree


class FedRep(Strategy):
    """Train a private head, then the shared extractor under that head (Collins et al., 2021)."""

    private: Layers = ("head",)
    head_epochs: NonNegativeInt = 1
    """The number of epochs for the head. The extractor trains for `epochs`."""

    needs = frozenset({"labels", "trainable-head", "trainable-extractor"})
    uploads = "the extractor"

    def train(self, client: Client) -> Tree:
        client.fit(only=("head",), epochs=self.head_epochs)
        client.fit(only=("extractor",))
        return {"weights": self.weights(client.modules)}

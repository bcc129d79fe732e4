from pydantic import NonNegativeInt

from fedpeel.strategies.base import Strategy
from fedpeel.training.client import Client
from fedpeel.trees import Tree


class FedBABU(Strategy):
    """Train the extractor under a fixed random head, then fine-tune both (Oh et al., 2022).

    The paper fine-tunes once, after the last round. Here every post model is fine-tuned, so
    `evaluate.every` decides the cost. No round starts from a fine-tuned model, and the global model
    is not fine-tuned.
    """

    tuning_epochs: NonNegativeInt = 5
    """The number of fine-tuning epochs. PFLlib uses 10."""

    needs = frozenset({"labels", "trainable-extractor"})
    uploads = "the model, whose head never changes"
    fits_once = True

    def train(self, client: Client) -> Tree:
        client.fit(only=("extractor",))
        return {"weights": self.weights(client.modules)}

    def personalise(self, client: Client) -> None:
        client.fit(epochs=self.tuning_epochs)

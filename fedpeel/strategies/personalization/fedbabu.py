from pydantic import NonNegativeInt

from fedpeel.strategies.base import Strategy
from fedpeel.training.client import Client
from fedpeel.trees import Tree


class FedBABU(Strategy):
    """Train the extractor under a head that stays random, then fine-tune both (Oh et al., 2022).

    The paper fine-tunes once, after the last round. Here each post model is fine-tuned, and no
    round starts from one, so `evaluate.every` decides what that costs. `global` is not fine-tuned.
    """

    tuning_epochs: NonNegativeInt = 5
    """Of the fine-tuning. PFLlib has 10."""

    needs = frozenset({"labels", "trainable-extractor"})
    uploads = "the model, whose head never changes"
    fits_once = True

    def train(self, client: Client) -> Tree:
        client.fit(only=("extractor",))
        return {"weights": self.weights(client.modules)}

    def personalise(self, client: Client) -> None:
        client.fit(epochs=self.tuning_epochs)

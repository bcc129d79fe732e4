import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.base import Strategy
from fedpeel.tasks.features import frozen_extractor
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class MOON(Strategy):
    """Draw features to the global model's, and away from the last local one's (Li et al., 2021).

    The loss gains μ · −log softmax([cos(z, z_global), cos(z, z_previous)] / τ)[0]. z is the head's
    input, so the paper's projection layers are the model's to have. Both other models are in eval
    mode. In a client's first round they would be equal, and the term has no gradient.
    """

    mu: NonNegativeFloat = 1.0
    """The weight of the contrastive term."""
    temperature: PositiveFloat = 0.5
    """τ."""

    needs = frozenset({"labels"})

    def train(self, client: Client) -> Tree:
        if "previous" in client.state:
            others = client.received["weights"], client.state["previous"]
            extractors = [frozen_extractor(client.model, weights) for weights in others]

            def contrasted(step: Step) -> Tensor:
                own, inputs = functional.normalize(step.features), step.batch.inputs
                cosines = [(own * functional.normalize(f(inputs))).sum(1) for f in extractors]
                contrast = -(torch.stack(cosines) / self.temperature).log_softmax(0)[0].mean()
                return self.loss(step) + self.mu * contrast

            client.fit(loss=contrasted)
        else:
            client.fit()
        client.state["previous"] = self.weights(client.modules)
        return {"weights": client.state["previous"]}

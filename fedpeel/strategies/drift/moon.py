import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

from fedpeel.strategies.base import Strategy
from fedpeel.tasks.features import frozen_extractor
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class MOON(Strategy):
    """Pull features to the global model's, and away from the last local model's (Li et al., 2021).

    A client adds μ · −log softmax([cos(z, z_global), cos(z, z_previous)] / τ)[0] to its loss. The
    global and the previous model are in eval mode. In a client's first round those two would be
    equal, so the term has no gradient and is left out.

    Here z is the input of the head. To have the paper's projection layers, put them in the model.
    """

    mu: NonNegativeFloat = 1.0
    """μ: the weight of the contrastive term."""
    temperature: PositiveFloat = 0.5
    """τ: the temperature of the contrastive term."""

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

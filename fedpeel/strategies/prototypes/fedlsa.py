from collections.abc import Hashable, Iterator

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models
from fedpeel.models.parts import head_of
from fedpeel.strategies.base import Strategy
from fedpeel.strategies.parts import prototypes
from fedpeel.strategies.parts.descent import ClassVectors, descend
from fedpeel.strategies.parts.heads import SphereHead
from fedpeel.strategies.server import Server, Update
from fedpeel.training.client import Profile, Step
from fedpeel.trees import Tree


class FedLSA(Strategy):
    """Pull features on a sphere to anchors that the server learns (Fu et al., 2025).

    The head reads h, a projection of the features that is scaled to length 1. A client adds λ ·
    CE(h · anchors / τ) to its loss. The server trains each anchor a_i to minimise the global head's
    cross-entropy + α · log mean exp(a_i · a_j / τ), where the mean is over the other anchors a_j.

    Two choices are ours: h has the same size as the features, and the anchors have length 1. The
    defaults are among the values that the paper tunes over.
    """

    lambda_: NonNegativeFloat = 0.7
    """λ: the weight of the term that pulls features to their anchors."""
    alpha: NonNegativeFloat = 0.4
    """α: the weight of the term that pushes the anchors apart."""
    temperature: PositiveFloat = 0.1
    """τ: the temperature of both terms."""
    server_steps: NonNegativeInt = 500
    """The number of steps that the server trains the anchors for in each round."""
    server_lr: NonNegativeFloat = 0.01
    """The learning rate of the anchors."""

    needs = frozenset({"labels", "classes"})
    aggregates_sums = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        model = SphereHead.install(make())
        if variant is None:
            return {"model": model, "vectors": ClassVectors(*head_of(model).weight.shape)}
        return {"model": model}

    def start(self, server: Server) -> None:
        self._learn_anchors(server)

    def send(self, server: Server, to: Profile) -> Tree:
        return super().send(server, to) | {"anchors": server.state["anchors"]}

    def loss(self, step: Step) -> Tensor:
        points = SphereHead.of(step.model).embed(step.features)
        anchors = step.client.received["anchors"]
        compactness = prototypes.cosine_loss(points, step.batch.labels, anchors, self.temperature)
        return super().loss(step) + self.lambda_ * compactness

    def aggregate(self, server: Server, updates: Iterator[Update]) -> None:
        super().aggregate(server, updates)
        self._learn_anchors(server)

    def _learn_anchors(self, server: Server) -> None:
        vectors, head = server.modules["vectors"], head_of(server.modules["model"])
        itself = torch.eye(head.out_features, dtype=torch.bool)

        def loss(anchors: Tensor) -> Tensor:
            likeness = (anchors @ anchors.T / self.temperature).masked_fill(itself, -torch.inf)
            separation = likeness.logsumexp(1).mean()  # the paper's term, up to a constant
            return prototypes.calibration_loss(head, anchors) + self.alpha * separation

        losses = (loss(functional.normalize(vectors())) for _ in range(self.server_steps))
        descend(torch.optim.SGD(vectors.parameters(), self.server_lr), losses)
        server.state["anchors"] = functional.normalize(vectors()).detach()

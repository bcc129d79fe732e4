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

    The head reads h, a projection of the features scaled to length 1, and a client's loss gains
    λ · CE(h · anchors / τ). The server trains the anchors on the global head's cross-entropy +
    α · log mean exp(a_i · a_j / τ) over the other anchors. Ours: h has the features' size, and the
    anchors have length 1. The defaults are among the values that the paper tunes over.
    """

    lambda_: NonNegativeFloat = 0.7
    alpha: NonNegativeFloat = 0.4
    temperature: PositiveFloat = 0.1
    """τ."""
    server_steps: NonNegativeInt = 500
    server_lr: NonNegativeFloat = 0.01

    needs = frozenset({"labels", "classes"})
    aggregates_sums = True

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        model = SphereHead.install(make())
        vectors = {"vectors": ClassVectors(*head_of(model).weight.shape)} if variant is None else {}
        return {"model": model, **vectors}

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
            separation = likeness.logsumexp(1).mean()  # the paper's, but for a constant
            return prototypes.calibration_loss(head, anchors) + self.alpha * separation

        losses = (loss(functional.normalize(vectors())) for _ in range(self.server_steps))
        descend(torch.optim.SGD(vectors.parameters(), self.server_lr), losses)
        server.state["anchors"] = functional.normalize(vectors()).detach()

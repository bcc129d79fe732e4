from collections.abc import Hashable
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models import Models
from fedpeel.models.parts import head_of
from fedpeel.strategies.distillation.fused import Fused, beheaded
from fedpeel.strategies.distillation.helper_model import HelperModelStrategy
from fedpeel.training.client import Client, Step
from fedpeel.trees import Tree


class FedMRL(HelperModelStrategy):
    """Fuse a client's features with a small shared model's, and nest them (Yi et al., 2024).

    A private linear layer maps both models' features to one vector. The client's head reads the
    whole vector and makes the prediction. The helper's head reads only the first part of the
    vector. Training minimises the cross-entropies of both heads.

    Here the helper's features keep their own size. In the paper they have the size of that first
    part.
    """

    coarse: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of the fused vector that the helper's head reads."""
    coarse_weight: NonNegativeFloat = 1.0
    """The weight of the loss of the helper's head."""

    uploads = "a small extractor and its head"

    def has_global_model(self) -> bool:
        return False

    def build(self, make: Models, variant: Hashable | None) -> dict[str, nn.Module]:
        small, old = beheaded(make.smallest(), make.example())
        coarse = nn.Linear(max(1, round(self.coarse * old.in_features)), old.out_features)
        modules: dict[str, nn.Module] = {"helper": nn.ModuleDict({"small": small, "head": coarse})}
        if variant is not None:
            own, head = beheaded(make(), make.example(), old.in_features)
            modules = {"model": Fused(own, small, _Projector(head.in_features), head)} | modules
        return modules

    def train(self, client: Client) -> Tree:
        client.fit(["model", "helper"])
        return {"weights": self.weights(client.modules)}

    def loss(self, step: Step) -> Tensor:
        head = head_of(step.client.modules["helper"])
        scores = head(step.features[:, : head.in_features])
        coarse = functional.cross_entropy(scores, step.batch.labels)
        return super().loss(step) + self.coarse_weight * coarse


class _Projector(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * size, size)

    def forward(self, own: Tensor, small: Tensor) -> Tensor:
        fused: Tensor = self.linear(torch.cat([small, own], 1))
        return fused

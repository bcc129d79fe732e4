"""Training on the server, whose only data is what clients sent or what it generates."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def descend(optimizer: torch.optim.Optimizer, losses: Iterable[Tensor]) -> None:
    """Take one optimiser step for each loss.

    `losses` must be lazy, so that each loss is computed after the previous step.
    """
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    optimizer.zero_grad()


class ClassVectors(nn.Module):
    """A trainable vector for each class, passed through two linear layers."""

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        self.seeds = nn.Parameter(torch.randn(classes, size))
        self.layers = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size))

    def forward(self) -> Tensor:
        vectors: Tensor = self.layers(self.seeds)
        return vectors

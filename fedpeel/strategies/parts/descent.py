"""Training on the server, which has no data but what clients sent or what it makes up."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def descend(optimizer: torch.optim.Optimizer, losses: Iterable[Tensor]) -> None:
    """A step for each loss, so `losses` has to compute them one by one."""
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

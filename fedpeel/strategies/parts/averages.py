"""Averaging a tensor that clients send beside their weights.

A client sends the tensor as it is, and the server weighs it. Multiplied by the number of samples,
it could give away that number, which a site may have rounded. Only a secure sum needs the product.
"""

import torch
from torch import Tensor

from fedpeel.strategies.server import Update
from fedpeel.training.client import Client
from fedpeel.trees import Tree, same_shapes


def check_shape(update: Update, key: str, like: Tensor) -> None:
    """Raise unless the update has a tensor of this shape under `key`."""
    same_shapes({key: like}, {key: update.payload[key]} if key in update.payload else {})


def weighted(client: Client, update: Tree, key: str) -> Tree:
    """Return the update as a summand that `Average` can read: with `key` times the samples."""
    if key not in update:
        return update
    return update | {key: client.who.samples * update[key]}


class Average:
    """The mean of the updates' tensors under one key, weighted by samples."""

    def __init__(self, key: str) -> None:
        self._key, self.samples = key, 0
        self._total = torch.zeros((), dtype=torch.float64)

    def add(self, update: Update) -> None:
        weight = 1 if update.summed else update.who.samples
        self._total = self._total + weight * update.payload[self._key].double()
        self.samples += update.who.samples

    def value(self) -> Tensor:
        return (self._total / self.samples).float()

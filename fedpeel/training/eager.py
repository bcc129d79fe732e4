"""The steps of one `fit`, each run by Python."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedpeel.training.batches import Batch, Batches
from fedpeel.training.optimizers import Optimizer

Backward = Callable[[Batch, int], Tensor]
"""Leaves the gradients for a batch and a step's index, and returns the task's loss."""


class EagerLoop:
    def __init__(self, optimizer: Optimizer, data: Batches, flops: dict[int, int]) -> None:
        """`flops` has a step's by the size of its batch, and gains those that it lacks."""
        self.total = torch.zeros((), device=data.labels.device)
        """The task's loss, summed over the samples. It stays on the device."""
        self._optimizer, self._flops = optimizer, flops
        optimizer.zero_grad()

    def epoch(self, data: Batches, backward: Backward, first: int) -> None:
        """A step for each batch, in the order that `data` has. `first` is the first one's index."""
        for position, size in enumerate(data.sizes()):
            batch = data.batch(position)
            with data.counting(size, self._flops):
                self._step(batch, backward, first + position)

    def _step(self, batch: Batch, backward: Backward, index: int) -> None:
        self.total.add_(backward(batch, index), alpha=len(batch.labels))
        self._optimizer.step()
        self._optimizer.zero_grad()

"""The steps of one `fit`, each run by Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fedpeel.tasks.batch import Batch
from fedpeel.training.batches import Batches
from fedpeel.training.optimizers import Groups, Optimizer
from fedpeel.trees import Tree

Backward = Callable[[Batch, int], Tensor]
"""Leaves the gradients for a batch and a step's index, and returns the task's loss."""


@dataclass(frozen=True)
class Fit:
    """What one call of `Client.fit` trains, and how."""

    modules: Mapping[str, nn.Module]
    groups: Groups
    data: Batches
    sizes: list[int]
    """Of each step's batch."""
    backward: Backward
    trees: Callable[[], list[Tree]]
    """Gives the client's `state` and what it has `received`, which the hooks may use."""
    repeats: bool
    """Whether other clients' fits have the same step. One with a `loss` of its own does not."""
    draw: Tree = field(default_factory=dict)
    """Tensors that the caller fills before each step."""

    def tensors(self) -> list[Tensor]:
        """Return the tensors that last from one step to the next."""
        modules = nn.ModuleList(self.modules.values())
        carried = [each for each in tree_leaves(self.trees()) if isinstance(each, Tensor)]
        return [*modules.parameters(), *modules.buffers(), *carried]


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
        self.descend()

    def descend(self) -> None:
        """Take the optimiser's step with the gradients as they are, and clear them."""
        self._optimizer.step()
        self._optimizer.zero_grad()

"""The eager training loop, in which Python runs every step."""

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
"""A function of a batch and a step's index, which fills `grad` and returns the task's loss."""


@dataclass(frozen=True)
class Fit:
    """What one call of `Client.fit` trains, and how."""

    modules: Mapping[str, nn.Module]
    groups: Groups
    data: Batches
    sizes: list[int]
    """The number of samples in each step's batch."""
    backward: Backward
    trees: Callable[[], list[Tree]]
    """A function that returns the client's `state` and `received`, which the hooks may use."""
    repeats: bool
    """Whether other clients take the same step. That is not so if `fit` was given a `loss`."""
    draw: Tree = field(default_factory=dict)
    """Tensors that the caller fills before each step."""

    def tensors(self) -> list[Tensor]:
        """Return the tensors that last from one step to the next."""
        modules = nn.ModuleList(self.modules.values())
        carried = [each for each in tree_leaves(self.trees()) if isinstance(each, Tensor)]
        return [*modules.parameters(), *modules.buffers(), *carried]


class EagerLoop:
    """Runs the steps of one `fit` in Python.

    `flops` holds the known cost of a step by batch size. The loop adds the sizes that it measures.
    """

    def __init__(self, optimizer: Optimizer, data: Batches, flops: dict[int, int]) -> None:
        self.total = torch.zeros((), device=data.labels.device)
        """The task's loss summed over the samples, kept on the device so that no step waits."""
        self._optimizer, self._flops = optimizer, flops
        optimizer.zero_grad()

    def epoch(self, data: Batches, backward: Backward, first: int) -> None:
        """Take a step for each batch of `data`, in order. The first step has the index `first`."""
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

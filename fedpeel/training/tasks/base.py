from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from fedpeel.settings import Component
from fedpeel.training.batches import Batch, Batches

Objective = Callable[[nn.Module, Batch], tuple[Tensor, Tensor]]
"""Runs a model on a batch, and gives its output and the task's loss."""


class Task(Component):
    needs_labels: ClassVar[bool] = True
    needs_images: ClassVar[bool] = False

    def equip(self, model: nn.Module) -> None:
        """Add to a new model whatever the task trains beside it."""

    def ready_to_score(self, model: nn.Module, data: Callable[[], Batches]) -> None:
        """Make the model's output a prediction. No such change lasts into the next round."""

    def objective(self, data: Batches) -> Objective:
        """The objective for a client with this training data."""
        raise NotImplementedError

"""What the tasks that learn from targets have in common."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import field_validator
from torch import Tensor, nn

from fedpeel.config import Reference, code
from fedpeel.models.outputs import as_returned
from fedpeel.tasks.base import Objective, Task
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.text import suggest

Criterion = Callable[[Tensor, Tensor], Tensor]


class Labelled(Task):
    """The base of tasks whose loss compares the model's output with the batch's targets."""

    loss: Reference

    _losses: ClassVar[tuple[str, ...]]
    """The names of the built-in losses. Any other `loss` refers to a user's function."""

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: str) -> str:
        if loss not in cls._losses and not code.is_reference(loss):
            raise ValueError(f"there is no loss `{loss}`. {suggest(loss, cls._losses)}")
        if loss not in cls._losses and not callable(code.load(loss)):
            raise ValueError(f"`{loss}` is not a function.")
        return loss

    def objective(self, data: Samples) -> Objective:
        criterion = self._bound_criterion(data)

        def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
            output = model(batch.inputs)
            return output, criterion(model, output, batch.labels)

        return run

    def _bound_criterion(self, data: Samples) -> Callable[[nn.Module, Tensor, Tensor], Tensor]:
        """Return the loss as a function of the model, its output and the targets."""
        if self.loss in self._losses:
            built_in = self._criterion(data)
            return lambda _, output, labels: built_in(output, labels)
        own = code.load(self.loss)
        own = own() if isinstance(own, type) else own
        return lambda model, output, labels: own(*as_returned(model, output, labels))

    def _criterion(self, data: Samples) -> Criterion:
        """Return the built-in loss that `loss` names, for a client with these samples."""
        raise NotImplementedError

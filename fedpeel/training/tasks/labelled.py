"""What the tasks that learn from targets have in common."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import field_validator
from torch import Tensor, nn

from fedpeel.models.outputs import as_returned
from fedpeel.settings import Reference, code
from fedpeel.text import suggest
from fedpeel.training.batches import Batch, Batches
from fedpeel.training.tasks.base import Objective, Task

Criterion = Callable[[Tensor, Tensor], Tensor]


class Labelled(Task):
    loss: Reference

    _losses: ClassVar[tuple[str, ...]]

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: str) -> str:
        if loss not in cls._losses and not code.is_reference(loss):
            raise ValueError(f"there is no loss `{loss}`. {suggest(loss, cls._losses)}")
        if loss not in cls._losses and not callable(code.load(loss)):
            raise ValueError(f"`{loss}` is not a function.")
        return loss

    def objective(self, data: Batches) -> Objective:
        own = self.loss not in self._losses
        criterion = code.load(self.loss) if own else self._criterion(data)
        criterion = criterion() if isinstance(criterion, type) else criterion

        def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
            output = model(batch.inputs)
            given = as_returned(model, output, batch.labels) if own else (output, batch.labels)
            return output, criterion(*given)

        return run

    def _criterion(self, data: Batches) -> Criterion:
        raise NotImplementedError

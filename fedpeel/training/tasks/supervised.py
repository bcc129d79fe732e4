from collections.abc import Callable

from pydantic import field_validator
from torch import Tensor, nn
from torch.nn import functional

from fedpeel.models.outputs import as_returned
from fedpeel.settings import Reference, code
from fedpeel.text import suggest
from fedpeel.training.batches import Batch, Batches
from fedpeel.training.tasks.base import Objective, Task

_LOSSES = ("cross-entropy", "class-weighted")


class Supervised(Task):
    """Classify labelled samples."""

    loss: Reference = "cross-entropy"
    """`cross-entropy`, `class-weighted`, or your function of (output, labels)."""

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: str) -> str:
        if loss not in _LOSSES and not code.is_reference(loss):
            raise ValueError(f"there is no loss `{loss}`. {suggest(loss, _LOSSES)}")
        if loss not in _LOSSES and not callable(code.load(loss)):
            raise ValueError(f"`{loss}` is not a function.")
        return loss

    def objective(self, data: Batches) -> Objective:
        criterion, own = self._criterion(data), self.loss not in _LOSSES

        def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
            output = model(batch.inputs)
            return output, criterion(as_returned(model, output) if own else output, batch.labels)

        return run

    def _criterion(self, data: Batches) -> Callable[[Tensor, Tensor], Tensor]:
        if self.loss == "cross-entropy":
            return functional.cross_entropy
        if self.loss == "class-weighted":
            # Each class that the client has weighs the same in total, and a sample 1 on average.
            counts = data.labels.bincount(minlength=data.num_classes)
            weights = data.samples / ((counts > 0).sum() * counts.clamp(min=1))
            return lambda output, labels: functional.cross_entropy(
                output, labels, weights, reduction="none"
            ).mean()
        own = code.load(self.loss)
        return own() if isinstance(own, type) else own  # type: ignore[no-any-return]

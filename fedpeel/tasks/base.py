from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from fedpeel.config import Component
from fedpeel.tasks import scores
from fedpeel.tasks.batch import Batch, Samples
from fedpeel.tasks.targets import TargetSpec, target_spec
from fedpeel.trees import Tensors

Objective = Callable[[nn.Module, Batch], tuple[Tensor, Tensor]]
"""Runs a model on a batch, and gives its output and the task's loss."""


class Task(Component):
    """What a model learns from a batch, and how it is scored."""

    needs_labels: ClassVar[bool] = True
    needs_images: ClassVar[bool] = False
    has_classes: ClassVar[bool] = True
    """Whether classes, or what stands for them, tell in the outputs. If not, none is analysed."""
    target: ClassVar[str] = "class"
    """What a batch's `labels` hold: a class, numbers, a 0 or 1 for several labels, or a mask."""
    metric_names: ClassVar[tuple[str, ...]] = scores.CLASS_METRICS
    """Those of `metrics` that can be the headline. The first is the default."""

    @property
    def target_spec(self) -> TargetSpec:
        """The object that reads, encodes and shapes the kind of target that `target` names."""
        return target_spec(self.target)

    def equip(self, model: nn.Module) -> None:
        """Add to a new model whatever the task trains beside it."""

    def ready_to_score(self, model: nn.Module, data: Callable[[], Samples]) -> None:
        """Make the model's output a prediction. No such change lasts into the next round."""

    def objective(self, data: Samples) -> Objective:
        """The objective for a client with this training data."""
        raise NotImplementedError

    def statistics(self, output: Tensor, batch: Batch) -> Tensors:
        """Sums over a held-out batch. They are added up over batches and clients."""
        return scores.class_statistics(output, batch.labels)

    def metrics(self, total: Tensors) -> dict[str, float | None]:
        """Scores by name, from the sums of `statistics` and their number of `samples`."""
        return scores.class_metrics(total)

    def sample_scores(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A value for each sample, whose mean is the first metric. They give paired intervals."""
        return (outputs.argmax(1) == labels).cpu()

"""A batch of samples, and the collection of samples that a task reads batches from."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from fedpeel.data.preparation import Target


class Batch(NamedTuple):
    """A batch of prepared samples, as tasks and strategies get it.

    Args:
        inputs: The model's input. Images have values from −1 to 1.
        labels: Each sample's class index, or the task's other kind of target.
        domains: The index of each sample's domain.

    Example:
        >>> loss = functional.cross_entropy(model(batch.inputs), batch.labels)
    """

    inputs: Tensor
    labels: Tensor
    domains: Tensor


class Samples(Protocol):
    """What a task reads of a client's samples. `fedpeel.training.batches.Batches` provides it.

    It is a dataclass, so that tasks can copy it with other `labels`, `domains` or `order`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def labels(self) -> Tensor:
        """The targets of all samples."""

    @property
    def domains(self) -> Tensor:
        """The domain indices of all samples."""

    @property
    def order(self) -> Tensor | None:
        """The positions of the samples that the batches hold, or None for all of them in turn."""

    @property
    def samples(self) -> int:
        """The number of samples in all batches together."""

    @property
    def num_classes(self) -> int:
        """The number of the model's outputs."""

    @property
    def pixels(self) -> bool:
        """Whether the inputs are images, with values from −1 to 1."""

    @property
    def target(self) -> Target | None:
        """The kind and scaling of the targets, or None for classes."""

    def sizes(self) -> list[int]:
        """Return the number of samples in each batch."""

    def __iter__(self) -> Iterator[Batch]: ...

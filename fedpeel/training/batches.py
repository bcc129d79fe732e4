"""A client's samples, cut into batches. They stay on its device, unless they are too many."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpeel.data import Dataset
from fedpeel.data.preparation import Target
from fedpeel.data.source import Rows
from fedpeel.tasks.batch import Batch
from fedpeel.training.flops import FlopMeter
from fedpeel.training.frozen.prefix import Prefix
from fedpeel.training.frozen.skipper import mark

MOST_RESIDENT_BYTES = 2**30
_VALUES_A_BATCH = 2**19


@dataclass(frozen=True)
class OnDisk:
    """Stands in for a tensor with a row for each sample, and reads only the rows that are used."""

    read: Callable[[slice | Rows], NDArray[Any]]
    device: torch.device

    def __getitem__(self, chosen: slice | Rows) -> Tensor:
        return torch.from_numpy(self.read(chosen)).to(self.device)

    def index_select(self, dimension: int, positions: Tensor) -> Tensor:
        return self[positions.cpu().numpy()]


Column = Tensor | OnDisk


@dataclass(frozen=True)
class PrefixOutputs:
    """What a model's frozen first layers give for each sample."""

    prefix: Prefix
    columns: Sequence[Column]
    made_from: tuple[Column, int] | None = None
    """The inputs and their version, where a hook could replace or change those."""


def scoring_size(dataset: Dataset) -> int:
    """A batch size that suits a pass without gradients."""
    return max(1, min(256, _VALUES_A_BATCH // math.prod(dataset.input_shape)))


def resident_bytes(dataset: Dataset, rows: Rows) -> int:
    """0 if the rows are read from the cache one batch at a time."""
    size = len(rows) * dataset.take(rows[:1]).nbytes
    return size if size <= MOST_RESIDENT_BYTES else 0


@dataclass(frozen=True)
class Batches:
    """Iterates in a fixed order. Pixels become floats from −1 to 1 one batch at a time."""

    inputs: Column
    labels: Tensor
    domains: Tensor
    num_classes: int
    batch_size: int
    pixels: bool = False
    channels_last: bool = False
    meter: FlopMeter | None = None
    order: Tensor | None = None
    target: Target | None = None
    _outputs: PrefixOutputs | None = None

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        rows: Rows,
        batch_size: int,
        device: torch.device,
        channels_last: bool,
    ) -> Self:
        on_disk = OnDisk(lambda chosen: dataset.take(rows[chosen]), device)
        inputs = on_disk[:] if resident_bytes(dataset, rows) else on_disk
        columns = dataset.targets_of(rows), dataset.domains[rows]
        labels, domains = (torch.from_numpy(column).to(device) for column in columns)
        layout = len(dataset.classes), batch_size, dataset.pixels, channels_last
        return cls(inputs, labels, domains, *layout, target=dataset.preparation.target)

    @property
    def samples(self) -> int:
        return len(self.labels if self.order is None else self.order)

    def shuffled(self, fraction: float = 1.0) -> Self:
        """A random `fraction` of the samples in random order, from torch's global generator."""
        count = max(min(2, self.samples), round(fraction * self.samples))
        # From pinned memory, the copy does not wait for the steps that a GPU has yet to run.
        order = torch.randperm(self.samples, pin_memory=self.labels.is_cuda)[:count]
        order = order.to(self.labels.device, non_blocking=self.labels.is_cuda)
        return replace(self, order=order if self.order is None else self.order[order])

    def first(self, batches: int) -> Self:
        """Of shuffled ones."""
        assert self.order is not None
        whole = batches >= len(self)
        return self if whole else replace(self, order=self.order[: batches * self.batch_size])

    def example(self, size: int) -> Batch:
        """Return a batch of the first samples, repeated if there are fewer than `size`."""
        order = torch.arange(size, device=self.labels.device) % len(self.labels)
        return replace(self, order=order, batch_size=size).batch(0)

    def with_inputs(self, inputs: Tensor) -> Self:
        """The same samples as other tensors, such as their features."""
        return replace(self, inputs=inputs, pixels=False)

    def with_outputs(self, prefix: Prefix, columns: Sequence[Column]) -> Self:
        """Return the same samples, on which a model skips its frozen prefix."""
        made_from = self.inputs, getattr(self.inputs, "_version", 0)
        return replace(self, _outputs=PrefixOutputs(prefix, columns, made_from))

    @property
    def outputs(self) -> PrefixOutputs | None:
        """The frozen prefix's outputs, if they are known and the inputs have not changed."""
        if self._outputs is None or self._outputs.made_from is None:
            return self._outputs
        inputs, version = self._outputs.made_from
        same = inputs is self.inputs and version == getattr(inputs, "_version", 0)
        return self._outputs if same else None

    def __len__(self) -> int:
        # A remainder of up to half a batch joins the batch before it. BatchNorm cannot train on one
        # sample, and a last step on a handful can undo the round's training.
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + (rest > (self.batch_size // 2 if whole else 0))

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches, and count the FLOPs of what the caller does with each."""
        flops_by_size: dict[int, int] = {}
        for index in range(len(self)):
            batch = self.batch(index)
            with self.counting(len(batch.labels), flops_by_size):
                yield batch

    def sizes(self) -> list[int]:
        whole = [self.batch_size] * (len(self) - 1)
        return [*whole, self.samples - sum(whole)] if self.samples else []

    def counting(self, size: int, known: dict[int, int]) -> AbstractContextManager[None]:
        return self.meter.batch(size, known) if self.meter else nullcontext()

    def rows(self, first: int, end: int) -> list[Tensor]:
        """Return these batches' inputs, labels, domains and any `outputs`, as they are stored."""
        known = self.outputs.columns if self.outputs else ()
        span = slice(first * self.batch_size, None if end >= len(self) else end * self.batch_size)
        return [
            column[span] if self.order is None else column.index_select(0, self.order[span])
            for column in (self.inputs, self.labels, self.domains, *known)
        ]

    def batch(self, index: int) -> Batch:
        inputs, labels, domains, *known = self.rows(index, index + 1)
        if self.pixels:
            inputs = inputs.permute(0, 3, 1, 2).float().div_(127.5).sub_(1)
        elif self.order is None:
            inputs = inputs.clone()  # a model may write into its input
        if inputs.ndim == 4:
            layout = torch.channels_last if self.channels_last else torch.contiguous_format
            inputs = inputs.contiguous(memory_format=layout)
        if self.outputs:
            mark(inputs, self.outputs.prefix, known)
        return Batch(inputs, labels if labels.is_floating_point() else labels.long(), domains)
